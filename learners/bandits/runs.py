"""Parallel simulation runs of an ad agent, and their summary. A run depends only on the seed and its index."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat
from threading import Event
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from learners.bandits import rules
from learners.bandits.agent import AdAgent, parameters
from learners.bandits.ranking import AdRanking
from learners.bandits.simulator import PERIOD_COUNT, RunTotals, create_environment, create_totals, run_periods
from rtbcore import InputError
from rtbcore.data.datasets.ad_scenarios import resolve_click_rates
from rtbcore.intervals import compute_jeffreys_intervals, compute_mean_interval
from rtbcore.stats.random_streams import create_stream
from rtbcore.utils.cores import count_cpu_cores
from rtbcore.utils.display import Progress, ignore_progress

# Separate streams give all agents the same clicks under one seed (common random numbers).
ENVIRONMENT_STREAM = 1
AGENT_STREAM = 2
RATES_STREAM = 3

MAX_IMPRESSIONS = 10**12  # days of computation for one run, and still exact in a float
MAX_LAG = 10**7  # bounds `delay` and `batch`, since pending outcomes are held in memory
MAX_RESULT_SIZE = 10**8  # runs × (ads + periods). The results take 16 bytes for each
MAX_DRIFT = 10  # at this standard deviation of the log odds, most rates are practically 0 or 1
# Compiled code ignores Ctrl-C, so it returns after about this many impressions × ads: a fraction of a second.
WORK_PER_CALL = 10**7
NO_CLICK_TABLE = np.empty((0, 0), np.uint8)

T = TypeVar("T")


class SimulationConfig(NamedTuple):
    """The feedback delay, the feedback batch size and the drift of the rates. See `run_ads`."""

    delay: int
    batch: int
    drift: float


@dataclass(frozen=True)
class AdRuns:
    """The simulation results of one agent.

    Attributes:
        agent: The agent's name.
        params: The agent's parameters, including defaults.
        rates: Each ad's true click rate, before any drift.
        times: The impression counts at which the totals were recorded, from 0 to the length of a run.
        clicks: Cumulative clicks, by run and time.
        regret: Cumulative regret, by run and time: the expected clicks lost by not showing the best ad.
        ad_impressions: Total impressions, by run and ad.
        ad_clicks: Total clicks, by run and ad.
    """

    agent: str
    params: dict[str, Any]
    rates: np.ndarray
    times: np.ndarray
    clicks: np.ndarray
    regret: np.ndarray
    ad_impressions: np.ndarray
    ad_clicks: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        """Return the means over runs with 95% intervals, the worst run, and each ad's estimate in the median run."""
        clicks = self.clicks[:, -1]
        ctr = clicks / int(self.times[-1])
        regret = self.regret[:, -1]
        worst_run = regret.argmax()
        median_run = np.argsort(regret, kind="stable")[len(regret) // 2]
        return {
            "agent": self.agent,
            "params": self.params,
            "clicks": float(clicks.mean()),
            "clicks_interval": compute_mean_interval(clicks, lowest=0),
            "ctr": float(ctr.mean()),
            "ctr_interval": compute_mean_interval(ctr, lowest=0),
            "regret": float(regret.mean()),
            "regret_interval": compute_mean_interval(regret, lowest=0),
            "worst_run": {"clicks": int(clicks[worst_run]), "regret": float(regret[worst_run])},
            "ads": self._summarize_ads(median_run),
        }

    def _summarize_ads(self, run: int) -> list[dict[str, Any]]:
        """Return each ad's true rate, its mean impressions over all runs, and its estimated rate in `run`."""
        rates = self.rates.tolist()
        mean_impressions = self.ad_impressions.mean(axis=0).tolist()
        impressions = self.ad_impressions[run].tolist()
        clicks = self.ad_clicks[run].tolist()
        intervals = compute_jeffreys_intervals(self.ad_clicks[run], self.ad_impressions[run])
        return [
            {
                "ad": ad,
                "rate": rates[ad],
                "impressions": mean_impressions[ad],
                "estimate": clicks[ad] / impressions[ad] if impressions[ad] else None,
                "interval": intervals[ad],
            }
            for ad in range(len(rates))
        ]


def run_ads(
    agent: str,
    ads: str | ArrayLike,
    impressions: int = 10_000,
    runs: int = 100,
    *,
    seed: int = 0,
    delay: int = 0,
    batch: int = 1,
    drift: float = 0.0,
    progress: Progress = ignore_progress,
    **params: Any,
) -> AdRuns:
    """Simulate independent runs of an agent on ads whose true click rates are hidden from it.

    Args:
        agent: The name of an ad agent, such as "thompson".
        ads: A scenario's name, a list of click rates, or a table of 0 and 1 with a column for each ad. Each run
            shuffles the table's rows.
        impressions: The number of impressions per run.
        runs: The number of runs, each with an untrained agent.
        seed: The random seed. Under one seed, all agents get the same random outcomes.
        delay: The feedback delay, in impressions.
        batch: The number of outcomes that are delivered to the agent together.
        drift: The standard deviation of each ad's log odds about their initial value.
        progress: Called after each run.
        params: The agent's parameters, such as `epsilon=0.05`.

    Example:
        >>> summary = run_ads("ucb", [0.01, 0.02], impressions=5000, runs=20, c=0.5).to_dict()
        >>> low, high = summary["regret_interval"]
    """
    click_table = NO_CLICK_TABLE
    if isinstance(ads, str):
        rates = resolve_click_rates(scenario=ads)
    elif np.ndim(ads) == 2:
        click_table = _parse_click_table(np.asarray(ads), impressions, drift)
        rates = resolve_click_rates(ctr=click_table.mean(axis=0))
    else:
        rates = resolve_click_rates(ctr=ads)
    config = SimulationConfig(delay, batch, drift)
    _validate_limits(len(rates), impressions, runs, config)

    prototype = AdAgent(agent, len(rates), impressions=impressions, **params)
    run_totals = _simulate_runs(prototype, lambda run: rates, impressions, runs, seed, config, progress, click_table)
    return AdRuns(
        agent=agent,
        params=prototype.params,
        rates=rates,
        times=_compute_period_ends(impressions),
        clicks=np.array([totals.clicks for totals in run_totals]),
        regret=np.array([totals.regret for totals in run_totals]),
        ad_impressions=np.array([totals.ad_impressions for totals in run_totals]),
        ad_clicks=np.array([totals.ad_clicks for totals in run_totals]),
    )


def simulate_onward(
    agent: str,
    ranking: AdRanking,
    impressions: int = 10_000,
    runs: int = 100,
    *,
    seed: int = 0,
    delay: int = 0,
    batch: int = 1,
    drift: float = 0.0,
    progress: Progress = ignore_progress,
    **params: Any,
) -> dict[str, Any]:
    """Simulate `agent` continuing the test in `ranking`. Each run samples the true rates from their posteriors.

    The agent starts from the ranking's effective counts, and from its prior if fitted and `params` name no other.
    The other arguments are those of `run_ads`.

    Returns:
        The `agent` and its `params`, and three means over the runs, each with its 95% interval as in
        `gain_interval`: the `clicks`, the `regret`, and the `gain` in expected clicks over a uniform split.
    """
    if len(ranking.groups) > 1:
        raise InputError(f"the ads are in {len(ranking.groups)} groups that share no traffic; simulate one at a time")
    config = SimulationConfig(delay, batch, drift)
    _validate_limits(len(ranking.ads), impressions, runs, config)
    if ranking.prior.fitted and "alpha" in parameters(agent) and not params.keys() & {"alpha", "beta"}:
        params |= {"alpha": ranking.prior.alpha, "beta": ranking.prior.beta}
    prototype = AdAgent(agent, len(ranking.ads), impressions=impressions, **params)
    rules.update_totals(prototype.settings, prototype.counts, ranking.effective_impressions, ranking.effective_clicks)

    def get_rates(run: int) -> np.ndarray:
        return np.random.default_rng([seed, run, RATES_STREAM]).beta(ranking.alpha, ranking.beta)

    run_totals = _simulate_runs(prototype, get_rates, impressions, runs, seed, config, progress)
    uniform_totals = _simulate_runs(
        AdAgent("random", len(ranking.ads)), get_rates, impressions, runs, seed, config, ignore_progress
    )
    clicks = np.array([totals.clicks[-1] for totals in run_totals])
    regret = np.array([totals.regret[-1] for totals in run_totals])
    gain = np.array([totals.regret[-1] for totals in uniform_totals]) - regret
    return {
        "agent": agent,
        "params": prototype.params,
        "clicks": float(clicks.mean()),
        "clicks_interval": compute_mean_interval(clicks, lowest=0),
        "gain": float(gain.mean()),
        "gain_interval": compute_mean_interval(gain),
        "regret": float(regret.mean()),
        "regret_interval": compute_mean_interval(regret, lowest=0),
    }


def _simulate_runs(
    agent: AdAgent,
    get_rates: Callable[[int], np.ndarray],
    impressions: int,
    runs: int,
    seed: int,
    config: SimulationConfig,
    progress: Progress,
    click_table: np.ndarray = NO_CLICK_TABLE,
) -> list[RunTotals]:
    """Return the totals of `runs` runs of copies of `agent`. `get_rates` maps a run's index to its true rates."""
    ad_count = agent.counts.shape[1]
    times = _compute_period_ends(impressions)
    periods_per_call = max(WORK_PER_CALL * PERIOD_COUNT // (impressions * ad_count), 1)

    def simulate_run(run_index: int, stop: Event) -> RunTotals:
        row_order = _shuffle_rows(len(click_table), seed, run_index)
        rng = create_stream(seed, run_index, ENVIRONMENT_STREAM)
        environment = create_environment(get_rates(run_index), click_table, row_order, rng, **config._asdict())
        arrays = agent.copy_arrays(create_stream(seed, run_index, AGENT_STREAM))
        totals = create_totals(ad_count)
        for start in range(0, PERIOD_COUNT, periods_per_call):
            if stop.is_set():
                break
            run_periods(arrays, environment, totals, times, start, min(start + periods_per_call, PERIOD_COUNT))
        return totals

    return map_runs(simulate_run, runs, f"Running {agent.name}", progress)


def map_runs(run_one: Callable[[int, Event], T], run_count: int, label: str, progress: Progress) -> list[T]:
    """Return `run_one(index, stop)` for each index below `run_count`, reporting to `progress` under `label`.

    Threads suffice, since the compiled loops release the GIL. `stop` is set after Ctrl-C or an error, to cancel runs.
    """
    stop = Event()
    if run_count == 1:  # Starting a thread can take longer than the run.
        return [run_one(0, stop)]
    results = []
    pool = ThreadPoolExecutor(count_cpu_cores())
    try:
        for result in pool.map(run_one, range(run_count), repeat(stop)):
            results.append(result)
            progress(label, len(results), run_count)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    return results


def _compute_period_ends(impressions: int) -> np.ndarray:
    return np.arange(PERIOD_COUNT + 1) * impressions // PERIOD_COUNT


def _shuffle_rows(row_count: int, seed: int, run_index: int) -> np.ndarray:
    if row_count == 0:  # Seeding a generator costs as much as a short run.
        return np.empty(0, np.int64)
    return np.random.default_rng([seed, run_index]).permutation(row_count)


def _parse_click_table(table: np.ndarray, impressions: int, drift: float) -> np.ndarray:
    invalid_cells = np.argwhere((table != 0) & (table != 1))
    if len(invalid_cells):
        row, column = invalid_cells[0]
        raise InputError(f"row {row}, column {column} of the click table is {table[row, column]}, not 0 or 1")
    if impressions > len(table) or drift:
        raise InputError(
            f"a click table allows at most {len(table):,} impressions (one per row) and no drift, "
            f"but impressions is {impressions:,} and drift is {drift:g}"
        )
    return np.array(table, np.uint8, order="C")


def _validate_limits(ad_count: int, impressions: int, runs: int, config: SimulationConfig) -> None:
    """Raise `InputError` if an argument of `run_ads` is out of range, or the results would not fit in memory."""
    _validate_range("impressions", impressions, 1, MAX_IMPRESSIONS)
    _validate_range("runs", runs, 1, MAX_RESULT_SIZE // (ad_count + PERIOD_COUNT), qualifier=f" with {ad_count:,} ads")
    _validate_range("delay", config.delay, 0, MAX_LAG)
    _validate_range("batch", config.batch, 1, MAX_LAG)
    _validate_range("drift", config.drift, 0, MAX_DRIFT)


def _validate_range(name: str, value: float, minimum: int, maximum: int, qualifier: str = "") -> None:
    if not minimum <= value <= maximum:
        raise InputError(f"`{name}=` must be at least {minimum} and at most {maximum:,}{qualifier}, not {value}")


def find_best_ads(rates: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest `rates`, in ascending order of index."""
    best_first = np.argsort(-rates, kind="stable")
    return np.sort(best_first[:count])
