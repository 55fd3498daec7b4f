"""`Task`: all the data that an agent may be fitted on, namely the training log and the configuration of the flights."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rtbcore.agents.levels import Levels
from rtbcore.auction.formulas import Formula
from rtbcore.auction.kernel import run_kernel_on_log
from rtbcore.auction.rules import Rules, get_min_winning_bid, split_by_auction_type
from rtbcore.hindsight.fixed_lambda import compute_sweep_totals
from rtbcore.hindsight.spend_curve import SpendCurve, spend_curve
from rtbcore.model.clicks import estimate_cpc, estimate_ctr
from rtbcore.model.log import MAX_TICKS, Log, Summary, has_auctionnet_data
from rtbcore.model.requests import Requests
from rtbcore.prices.model import get_price_model
from rtbcore.prices.shading import Shading
from rtbcore.protocols.protocol import Protocol
from rtbcore.stats.row_sampling import sample_column
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError
from rtbcore.utils.jit import jit

# Sample sizes for a price histogram. Prices wider than 16 bits must be sorted; 16-bit ones are only counted.
MAX_SORTED_PRICES = 200_000
MAX_COUNTED_PRICES = 8_000_000
# The offsets of log λ that `best_lambda` searches: 0.5% apart near zero, and up to a factor of 3.4. The order is 0, +a,
# −a, +b, −b and so on, so that the smallest offset wins a tie.
_STEP_SIZES = np.sinh(np.linspace(0, 5, 17))[1:] / 60
LOG_LAMBDA_STEPS = np.array([0.0, *(sign * size for size in _STEP_SIZES for sign in (1, -1))])
MAX_SAMPLE_ROWS = 50_000  # Each point of the curve takes one pass over the sample.
POINTS_PER_DOUBLING = 4  # of λ; the curve is smooth between them
TAIL_QUANTILE = 1e-4  # The curve need not cover pCTRs below this quantile.
SATURATION_FACTOR = 100  # A valuation of this many times the maximum bid gets nearly that bid at any win rate.


class PriceCounts(NamedTuple):
    """A histogram of market prices."""

    prices: np.ndarray  # the distinct prices in ticks, ascending; int64, so that arithmetic does not overflow
    counts: np.ndarray  # the number of auctions at each price


@dataclass(frozen=True)
class Task:
    """The argument of an agent's `fit`. Of the test log it holds only the length and the price unit."""

    train: Log | Summary | None  # Read it through `log` or `summary`, which raise an error if it is missing.
    protocol: Protocol
    auctions: int  # in a full flight
    budget: int  # of a full flight, in ticks
    scale: int = 1  # ticks in one unit of the log's own prices
    seed: int = 0
    progress: Progress = ignore_progress
    traffic: np.ndarray | None = None  # under `daily`, the auctions to expect in each episode
    ceiling: int = MAX_TICKS  # on this agent's bids, in addition to the protocol's cap
    # If the log has a value column, each "pCTR" that the agent sees is a value: this much money times that number.
    value_unit: float | None = None
    down_sampled: Log | None = None  # `train` before negative sampling was undone, if any; it has all the clicks
    peers: Levels | None = None  # in a competition, the levels of each advertiser's warm-up day, its own among them

    @property
    def slots(self) -> int:
        """The number of slots in an auction: more than 1 only in a competition."""
        return self.protocol.slots

    @property
    def cpc_cap(self) -> float:
        """The maximum cost per expected click, in ticks; infinity if there is no cap."""
        return self.protocol.get_cpc_cap_ticks(self.scale, self.value_unit)

    @property
    def rules(self) -> Rules:
        """The auction rules, with any bid cap in ticks."""
        rules = self.protocol.get_tick_rules(self.scale)
        return rules._replace(cap=min(rules.cap, self.ceiling))

    @property
    def rate(self) -> float:
        """The budget per auction, in ticks."""
        return self.budget / self.auctions

    @property
    def summary(self) -> Log | Summary:
        """The training `auctions`, `clicks` and `cost`."""
        if self.train is None or self.train.auctions == 0:
            raise InputError("the agent needs a training log, and `train` is missing or empty")
        return self.train

    @property
    def log(self) -> Log:
        """The training rows."""
        if not isinstance(self.summary, Log):
            raise InputError("the agent is fitted on training rows, and an info.json summary has none")
        return self.summary

    @property
    def _uses_expected_clicks(self) -> bool:
        """Whether pCTRs replace clicks that are unknown, unrelated to a value column, or sampled from the pCTRs."""
        lacks_clicks = isinstance(self.train, Log) and not self.train.facts.has_clicks
        return lacks_clicks or bool(self.value_unit) or has_auctionnet_data(self.train)

    @property
    def ctr(self) -> float:
        """The training click rate, before any down-sampling; the mean pCTR if there was no click or it is a value."""
        if self._uses_expected_clicks:
            return self.log.pctr_sum / len(self.log)
        click_source = self.down_sampled or self.summary
        return estimate_ctr(click_source if click_source.clicks else self.log)

    @property
    def cost_per_click(self) -> float:
        """The training log's cost over its clicks, in ticks and before any down-sampling; or over its values."""
        if self._uses_expected_clicks:
            if not (self.log.pctr_sum and self.log.cost):
                raise InputError("the training log has no value or no cost")
            return self.log.cost / self.log.pctr_sum
        click_source = self.down_sampled or self.summary
        if not (click_source.clicks and click_source.cost):
            raise InputError("the training log has no click or no cost, and so no cost per click")
        return estimate_cpc(click_source)

    def curve(self, bids: Formula | Shading = Formula(), log: Log | None = None) -> SpendCurve:
        """Return the cost and value per auction at each λ, where `bids` is a formula or the result of `shading()`.

        Args:
            log: A subset of the training rows; by default, all of them.
        """
        log = self.log if log is None else log
        if isinstance(bids, Shading):
            return compute_shaded_spend_curve(log, bids, self.rules)
        return spend_curve(log, bids, self.rules)

    def shading(self) -> Shading:
        """Return the first-price bid shading for any request and λ, from a price model of the training log."""
        return Shading(get_price_model(self.log), self.rules)

    def make_backtest_task(self, log: Log) -> Task:
        """Return this task with the flights of `log`, at the same budget per auction."""
        if self.protocol.daily:
            return replace(self, progress=ignore_progress)
        auctions = self.protocol.flight_auctions or len(log)
        budget = min(self.budget * auctions // self.auctions, MAX_TICKS)
        return replace(self, auctions=auctions, budget=budget, progress=ignore_progress)

    def best_lambda(self, formula: Formula = Formula()) -> float:
        """Return the fixed λ of `formula` that wins the most training value under this protocol, rate and cap."""
        # Search around the λ that spends exactly the budget, which is optimal except for short flights and caps.
        curve = self.curve(formula)
        pacing_lambda = curve.lam_for(min(self.rate, curve.get_max_rate(self.cpc_cap)))
        lambdas = pacing_lambda * np.exp(LOG_LAMBDA_STEPS)
        budgets = np.full(len(lambdas), self.make_backtest_task(self.log).budget)
        totals = compute_sweep_totals(self.log, self.protocol, formula, lambdas, budgets)
        is_within_cap = totals.cost / self.cpc_cap <= totals.value
        return float(lambdas[np.where(is_within_cap, totals.value, 0).argmax()])

    def price_counts(self) -> PriceCounts:
        """Return the histogram of the training prices. A long log is sampled."""
        train = self.summary
        if isinstance(train, Summary):
            if train.price_counts is None:
                raise InputError("the agent needs the training prices, and the summary has no price_counter_train")
            return _make_price_counts(train.price_counts, ticks_per_step=train.scale)
        if train.price.dtype == np.uint16:
            return _make_price_counts(np.bincount(sample_column(train.price, MAX_COUNTED_PRICES)), ticks_per_step=1)
        prices, counts = np.unique(sample_column(train.price, MAX_SORTED_PRICES), return_counts=True)
        return PriceCounts(prices.astype(np.int64), counts)


def _make_price_counts(counts_by_price: np.ndarray, ticks_per_step: int) -> PriceCounts:
    price_indices = np.flatnonzero(counts_by_price)
    return PriceCounts(prices=price_indices * ticks_per_step, counts=counts_by_price[price_indices])


def compute_shaded_spend_curve(log: Log, shading: Shading, rules: Rules) -> SpendCurve:
    """Return the cost and value per auction by λ of bidding by `shading` on `log` under `rules`, without a budget."""
    log = log.sample(MAX_SAMPLE_ROWS, with_features=True)
    lambdas = _make_lambda_grid(log.pctr.astype(np.float64), shading)
    sums = np.zeros((len(lambdas), 2))
    for part, part_rules in split_by_auction_type(log, rules):
        if log.first_price is None or part_rules.first_price:
            sums += _sum_shaded_wins(part, shading, part_rules, lambdas)
        else:
            wins = [run_kernel_on_log(part, slice(None), lam, MAX_TICKS, Formula(), part_rules) for lam in lambdas]
            sums += [(won.cost, won.value) for won in wins]
    return SpendCurve(lambdas, sums[:, 0] / len(log), sums[:, 1] / len(log), price=log.cost / len(log))


def _sum_shaded_wins(log: Log, shading: Shading, rules: Rules, lambdas: np.ndarray) -> np.ndarray:
    """Return for each of `lambdas` the cost in ticks and the value that `shading` wins on the first-price `log`."""
    requests = Requests.of(log)
    groups = shading.model.assign_groups(requests)
    pctr_order = np.argsort(log.pctr)
    order = pctr_order[np.argsort(groups[pctr_order], kind="stable")]  # the fastest order for shading, at any λ
    groups = groups[order]
    floor = shading.model.get_binding_floors(requests)
    floor = None if floor is None else floor[order]
    min_winning_bid = get_min_winning_bid(log.price[order].astype(np.float64), rules)
    pctr = log.pctr[order].astype(np.float64)

    sums = np.empty((len(lambdas), 2))
    for index, lam in enumerate(lambdas):
        bids = shading.shade_grouped_bids(groups, pctr / lam, floor, is_sorted=True)
        sums[index] = _sum_cost_and_value(bids, min_winning_bid, pctr)
    return sums


@jit(fastmath={"reassoc"})  # allows vectorized sums
def _sum_cost_and_value(bids: np.ndarray, min_winning_bid: np.ndarray, pctr: np.ndarray) -> tuple[float, float]:
    cost = 0.0
    value = 0.0
    for i in range(len(bids)):
        won = bids[i] >= min_winning_bid[i]
        cost += bids[i] * won
        value += pctr[i] * won
    return cost, value


def _make_lambda_grid(pctr: np.ndarray, shading: Shading) -> np.ndarray:
    """Return descending λs, from one that values every `pctr` below the minimum bid to one that saturates the bids."""
    positive_pctr = pctr[pctr > 0] if pctr.any() else np.ones(1)
    bids = np.maximum(np.append(shading.candidates.bid, 1), 1)
    min_bid = bids[:-1].min(initial=bids.max())
    max_lambda = positive_pctr.max() / min_bid
    min_lambda = np.quantile(positive_pctr, TAIL_QUANTILE) / (SATURATION_FACTOR * bids.max())
    return np.geomspace(max_lambda, min_lambda, math.ceil(POINTS_PER_DOUBLING * math.log2(max_lambda / min_lambda)))
