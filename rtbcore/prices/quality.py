"""Evaluation of a price model on the test log, with a single pooled histogram as the baseline."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rtbcore.model.log import Campaign, Log
from rtbcore.model.requests import Requests
from rtbcore.model.values import has_unnormalized_values, normalize_campaign_values
from rtbcore.prices.model import PriceModel, get_price_model
from rtbcore.prices.ranges import PriceRanges, get_price_ranges
from rtbcore.utils.errors import InputError

BATCH_ROWS = 2**16  # bounds the memory used to score a long log
TRIAL_ROWS = 200_000  # sampled test rows: enough to estimate any win rate within a percentage point
TRIAL_SEED = 0


class TrialBids(NamedTuple):
    """Bids on a sample of test requests, with their outcomes and both models' predictions."""

    bid: np.ndarray  # in the log's own price unit
    won: np.ndarray
    win_probability: np.ndarray  # win probability under the price model
    pooled_win_probability: np.ndarray  # win probability under the pooled histogram
    median_price: np.ndarray  # of the request, by the price model and in the same unit


@dataclass(frozen=True, eq=False)
class PriceQuality:
    """The result of `price_quality`. ANLP is the mean of −ln P(the true price), so lower is better."""

    campaign: str
    source: str  # "real" or "simulated"
    auctions: int  # in the test log
    unknown_prices: int  # test auctions with a censored price; each is scored by the probability of its range
    anlp: float  # in steps of one unit of the log's prices
    anlp_pooled: float  # the same for a single histogram
    tick: float  # the finest step among the log's prices
    anlp_by_tick: float  # in steps of `tick`, which is more informative if most prices are a few units or less
    anlp_pooled_by_tick: float
    features: tuple[str, ...]  # those that the model uses, from the root of its tree down
    trial: TrialBids  # a bid log's own bids, or else training prices drawn at random

    def to_dict(self) -> dict[str, Any]:
        """Return all fields but `trial`, as `rtb price --json` prints them."""
        return {name: value for name, value in vars(self).items() if name != "trial"}


def price_quality(campaign: Campaign) -> PriceQuality:
    """Fit a price model and a single histogram on the training log, and score both on the test log.

    Args:
        campaign: Must have training rows; pCTRs are optional. Either split may be a bid log.

    Example:
        >>> quality = price_quality(load_campaign("2997"))
        >>> quality.anlp < quality.anlp_pooled
        True
    """
    if has_unnormalized_values(campaign.test):  # so that this is the model that a replay uses
        campaign = normalize_campaign_values(campaign)
    train = campaign.train
    test = campaign.test
    if not isinstance(train, Log):
        raise InputError(f"{campaign.name}: a price model is fitted on training rows, and there are none")
    if len(test) == 0:
        raise InputError(f"{campaign.name}: the test log has no auctions")
    test.require_prices(f"campaign {campaign.name}")
    model = get_price_model(train)
    pooled = PriceModel.fit(train, pooled=True)
    test = replace(test, pctr=test.pctr / model.estimate_pctr_level(test.pctr))

    anlp = {step: _compute_anlp(model, test, step) for step in {1, test.scale}}
    anlp_pooled = {step: _compute_anlp(pooled, test, step) for step in {1, test.scale}}
    return PriceQuality(
        campaign=campaign.name,
        source=campaign.source,
        auctions=len(test),
        unknown_prices=0 if test.price_known is None else int(np.count_nonzero(test.price_known == 0)),
        anlp=anlp[test.scale],
        anlp_pooled=anlp_pooled[test.scale],
        tick=1 / test.scale,
        anlp_by_tick=anlp[1],
        anlp_pooled_by_tick=anlp_pooled[1],
        features=model.features,
        trial=_sample_trial_bids(model, pooled, train, test.sample(TRIAL_ROWS, with_features=True)),
    )


def _compute_anlp(model: PriceModel, test: Log, step: int) -> float:
    """Return the ANLP of `model` on `test`. A known price counts as the interval of `step` ticks around it."""
    total = 0.0
    for start in range(0, len(test), BATCH_ROWS):
        rows = test[start : start + BATCH_ROWS]
        ranges = get_price_ranges(rows)
        known = ranges.known if rows.price_known is None else rows.price_known.view(bool)
        step_start = ranges.low // step * step
        step_end = step_start + step - 1
        scored = PriceRanges(np.where(known, step_start, ranges.low), np.where(known, step_end, ranges.high))
        total -= float(np.log(np.minimum(model.compute_likelihood(Requests.of(rows), scored), 1)).sum())
    return total / len(test)


def _sample_trial_bids(model: PriceModel, pooled: PriceModel, train: Log, test: Log) -> TrialBids:
    if test.bid is not None and test.won is not None:
        bids = test.bid.astype(np.int64)
        won = test.won.view(bool)
    else:
        bids = np.random.default_rng(TRIAL_SEED).choice(train.price, len(test)).astype(np.int64)
        won = bids >= test.price
    requests = Requests.of(test)
    return TrialBids(
        bid=bids / test.scale,
        won=won,
        win_probability=model.win_chance(requests, bids),
        pooled_win_probability=pooled.win_chance(requests, bids),
        median_price=model.predict_median_price(requests) / test.scale,
    )
