"""The compiled simulation of one bandit run on known click rates, with delayed feedback and drift."""

import math
from typing import NamedTuple

import numpy as np

from learners.bandits.rules import AgentArrays, select, update
from rtbcore.stats.random_streams import sample_normal, sample_uniform
from rtbcore.utils.jit import jit

# Periods per run, enough for a smooth curve. After each, the totals are recorded and drifting rates are updated.
PERIOD_COUNT = 200
DRIFT_TIME_CONSTANT = PERIOD_COUNT / 5  # in periods: the drift's autocorrelation falls to 1/e in a fifth of the run


class BanditEnvironment(NamedTuple):
    """The environment of one run. The run mutates `rates`, `log_odds_shift`, `rng` and `pending`."""

    initial_rates: np.ndarray  # each ad's click rate before any drift
    rates: np.ndarray  # each ad's current click rate
    log_odds_shift: np.ndarray  # each ad's current drift
    drift: float  # the stationary standard deviation of `log_odds_shift`
    click_table: np.ndarray  # outcomes by row and ad; if empty, they are sampled from `rates`
    row_order: np.ndarray  # the table's row for each impression
    rng: np.ndarray  # a stream of `rtbcore.stats.random_streams`
    delay: int  # the feedback delay, in impressions
    batch: int  # the number of outcomes that are delivered together
    pending: np.ndarray  # a ring buffer of undelivered outcomes, each packed as 2 * ad + click


class RunTotals(NamedTuple):
    """The results of one run."""

    clicks: np.ndarray  # cumulative, at the start and after each period
    regret: np.ndarray  # cumulative, like `clicks`
    ad_impressions: np.ndarray  # by ad
    ad_clicks: np.ndarray


def create_environment(
    rates: np.ndarray,
    click_table: np.ndarray,
    row_order: np.ndarray,
    rng: np.ndarray,
    *,
    drift: float,
    delay: int,
    batch: int,
) -> BanditEnvironment:
    """Return the `BanditEnvironment` before the first impression. The arguments are its fields."""
    ring_size = 1 << (delay + batch).bit_length()  # a power of two, so that a mask can wrap an index
    return BanditEnvironment(
        initial_rates=rates,
        rates=rates.copy(),
        log_odds_shift=np.zeros(len(rates)),
        drift=float(drift),
        click_table=click_table,
        row_order=row_order,
        rng=rng,
        delay=delay,
        batch=batch,
        pending=np.empty(ring_size, np.int64),
    )


def create_totals(ad_count: int) -> RunTotals:
    """Return zeroed `RunTotals` for `ad_count` ads."""
    return RunTotals(
        clicks=np.zeros(PERIOD_COUNT + 1),
        regret=np.zeros(PERIOD_COUNT + 1),
        ad_impressions=np.zeros(ad_count, np.int64),
        ad_clicks=np.zeros(ad_count, np.int64),
    )


@jit()
def run_periods(
    agent: AgentArrays, environment: BanditEnvironment, totals: RunTotals, times: np.ndarray, start: int, end: int
) -> None:
    """Simulate the periods in [`start`, `end`), and write their results to `totals`.

    Period p holds the impressions in [`times[p]`, `times[p + 1]`).
    """
    for period in range(start, end):
        clicks, regret = _serve_impressions(agent, environment, totals, times[period], times[period + 1])
        totals.clicks[period + 1] = totals.clicks[period] + clicks
        totals.regret[period + 1] = totals.regret[period] + regret
        if environment.drift:
            _apply_drift(environment)


@jit(_nrt=False)
def _serve_impressions(
    agent: AgentArrays, environment: BanditEnvironment, totals: RunTotals, start: int, end: int
) -> tuple[int, float]:
    """Serve the impressions in [`start`, `end`), add to the `totals` by ad, and return the clicks and the regret."""
    settings, counts, rng = agent
    rates = environment.rates
    best_rate = 0.0
    for ad in range(len(rates)):
        best_rate = max(best_rate, rates[ad])
    ring_mask = len(environment.pending) - 1
    delivered_count = max(start - environment.delay, 0) // environment.batch * environment.batch  # in earlier periods

    clicks = 0
    regret = 0.0
    for impression in range(start, end):
        ad = select(settings, counts, rng)
        if len(environment.click_table):
            click = environment.click_table[environment.row_order[impression], ad] > 0
        else:
            click = sample_uniform(environment.rng) < rates[ad]
        totals.ad_impressions[ad] += 1
        totals.ad_clicks[ad] += click
        clicks += click
        regret = regret + best_rate - rates[ad]

        environment.pending[impression & ring_mask] = 2 * ad + click
        due_count = impression + 1 - environment.delay - delivered_count
        if due_count >= environment.batch:
            for index in range(delivered_count, delivered_count + environment.batch):
                outcome = environment.pending[index & ring_mask]
                delivered_ad = outcome >> 1
                delivered_click = (outcome & 1) > 0
                update(settings, counts, delivered_ad, delivered_click)
            delivered_count += environment.batch
    return clicks, regret


@jit()
def _apply_drift(environment: BanditEnvironment) -> None:
    """Advance each ad's log odds by one step of a mean-reverting random walk, AR(1)."""
    autocorrelation = math.exp(-1 / DRIFT_TIME_CONSTANT)
    step_size = environment.drift * math.sqrt(1 - autocorrelation**2)  # keeps the variance stationary
    for ad in range(len(environment.rates)):
        shift = autocorrelation * environment.log_odds_shift[ad] + step_size * sample_normal(environment.rng)
        environment.log_odds_shift[ad] = shift
        # The odds are rate / (1 - rate). Scaling only the numerator avoids a division by zero at a rate of 1.
        scaled_rate = environment.initial_rates[ad] * math.exp(shift)
        environment.rates[ad] = scaled_rate / (scaled_rate + 1 - environment.initial_rates[ad])
