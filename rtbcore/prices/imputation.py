"""Imputation of a bid log's censored prices, so that code which needs every price can use the log.

Each censored price is sampled once from the log's own price model, within its row's bounds.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rtbcore.model.log import Log, downcast_ticks
from rtbcore.model.requests import Requests
from rtbcore.prices.model import PriceModel, get_price_model
from rtbcore.prices.ranges import UNBOUNDED, PriceRanges, get_competitor_ranges, get_price_ranges, select_branchless
from rtbcore.stats.random_streams import create_stream, sample_uniform
from rtbcore.utils.caching import cache_on_instance, get_cached_results
from rtbcore.utils.jit import jit, jit_inner

IMPUTATION_SEED = 0  # independent of the replay's seed: all agents and seeds get the same prices
BATCH_ROWS = 2**16  # bounds the memory used by the ranges of a long log


class _Distributions(NamedTuple):
    """A price model's distributions, in the form that compiled code takes."""

    starts: np.ndarray  # bin starts in ticks, followed by that of an empty bin
    cdf: np.ndarray  # the cumulative probabilities of all groups, flattened


def impute_prices(log: Log) -> Log:
    """Return `log` with each censored price sampled from its price model. The result depends only on its rows."""
    return log if log.facts.prices_filled or not log.has_unknown_prices else _create_imputed_log(log)


@cache_on_instance  # a comparison replays one log many times
def _create_imputed_log(log: Log) -> Log:
    model = get_price_model(log)
    imputed = replace(log, price=_sample_censored_prices(log, model), facts=replace(log.facts, prices_filled=True))
    get_cached_results(imputed)[get_price_model] = model  # Imputed prices play no part in a fit.
    return imputed


def impute_min_prices(log: Log) -> Log:
    """Return `log` with each censored price at its minimum: a loss just above the bid, a win at its floor or zero."""
    if log.bid is None or log.won is None or not log.has_unknown_prices:
        return log
    min_win_price = 0 if log.floor is None else np.minimum(log.floor, log.bid)
    price_dtype = downcast_ticks(np.array(int(log.bid.max()) + 1)).dtype
    return _fill_censored_prices(log, select_branchless(log.won, min_win_price, log.bid.astype(price_dtype) + 1))


def impute_max_prices(log: Log, unwinnable_price: int) -> Log:
    """Return `log` with each censored price at its maximum: a win at the bid, a loss at `unwinnable_price` ticks."""
    if log.bid is None or log.won is None or not log.has_unknown_prices:
        return log
    return _fill_censored_prices(log, select_branchless(log.won, log.bid, downcast_ticks(np.array(unwinnable_price))))


def _fill_censored_prices(log: Log, unknown_prices: np.ndarray) -> Log:
    assert log.price_known is not None
    price = downcast_ticks(select_branchless(log.price_known, log.price, unknown_prices))
    return replace(log, price=price, price_known=np.ones(len(log), np.uint8))


def _sample_censored_prices(log: Log, model: PriceModel) -> np.ndarray:
    starts = np.append(model.bins.starts, model.bins.starts[-1] + 1)  # samples in the last bin equal its start
    distributions = _Distributions(starts, model.cdf.ravel())
    rng = create_stream(IMPUTATION_SEED)
    prices = []
    for start in range(0, len(log), BATCH_ROWS):
        rows = log[start : start + BATCH_ROWS]
        requests = Requests.of(rows)
        ranges = get_price_ranges(rows)
        floor = model.get_binding_floors(requests)
        sampling_ranges = ranges if floor is None else get_competitor_ranges(ranges, floor)
        sampled = sampling_ranges.low.copy()
        censored_rows = np.flatnonzero(~sampling_ranges.known)
        _sample_prices(rng, distributions, model.assign_groups(requests), sampling_ranges, censored_rows, sampled)
        if floor is not None:
            sampled = np.maximum(sampled, floor)
        prices.append(downcast_ticks(np.clip(sampled, ranges.low, ranges.high)))
    return np.concatenate(prices)


@jit()
def _sample_prices(
    rng: np.ndarray,
    distributions: _Distributions,
    groups: np.ndarray,
    ranges: PriceRanges,
    rows: np.ndarray,
    prices: np.ndarray,
) -> None:
    """Sample `prices` in ticks for the censored `rows` within their `ranges`, by inverting their groups' CDFs.

    A censored range is one-sided: it starts at zero, or it is unbounded.
    """
    starts, cdf = distributions
    bounds = np.empty(len(rows), np.int64)
    bins = np.empty(len(rows), np.int64)
    for i, row in enumerate(rows):
        bins[i] = 0
        bounds[i] = ranges.low[row] if ranges.high[row] == UNBOUNDED else ranges.high[row] + 1
    _search_sorted_lockstep(starts, bins, len(starts) - 1, bounds)

    quantiles = np.empty(len(rows))
    indices = np.empty(len(rows), np.int64)  # into `cdf`
    for i, row in enumerate(rows):
        k = bins[i]
        indices[i] = groups[row] * len(starts)
        index = indices[i] + k
        bin_fraction = min((bounds[i] - starts[k]) / (starts[k + 1] - starts[k]), 1.0)
        below_bound = cdf[index] + bin_fraction * (cdf[index + 1] - cdf[index])
        min_quantile = 0.0 if ranges.low[row] == 0 else below_bound
        max_quantile = 1.0 if ranges.high[row] == UNBOUNDED else below_bound
        quantiles[i] = min_quantile + sample_uniform(rng) * (max_quantile - min_quantile)
    _search_sorted_lockstep(cdf, indices, len(starts) - 1, quantiles)

    for i, row in enumerate(rows):
        index = indices[i]
        bin_fraction = (quantiles[i] - cdf[index]) / max(cdf[index + 1] - cdf[index], 1e-300)
        k = index - groups[row] * len(starts)
        prices[row] = starts[k] + int(min(bin_fraction, 1.0) * (starts[k + 1] - starts[k]))


@jit_inner(_nrt=False)
def _search_sorted_lockstep(sorted_values: np.ndarray, indices: np.ndarray, span: int, values: np.ndarray) -> None:
    """Advance each of `indices` to the last of `span` entries of `sorted_values` that is at most its entry of `values`.

    The binary searches run in lockstep, which overlaps their memory latency.
    """
    while span > 1:
        half = span >> 1
        for i in range(len(indices)):
            indices[i] += half * (sorted_values[np.uint64(indices[i] + half)] <= values[i])
        span -= half
