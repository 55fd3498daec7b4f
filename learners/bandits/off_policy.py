"""Off-policy evaluation: an ad agent's click rate, estimated from traffic that a logging policy served.

A row matches if the agent selects the logged ad. Matches are biased towards the logging policy's frequent ads, and
rejection sampling removes that bias. The agent learns only from accepted rows, so its history is distributed as it
would be online. If it learned from rejected rows too, no later weighting could correct that history.
"""

from threading import Event, Lock
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from learners.bandits.agent import AdAgent
from learners.bandits.rules import AgentArrays, record_selection, select, select_or_reject, update
from learners.bandits.runs import WORK_PER_CALL, map_runs
from rtbcore import InputError
from rtbcore.intervals import estimate_weighted_ctr
from rtbcore.stats.random_streams import create_stream, sample_uniform
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.jit import jit

MAX_RUNS = 10**6  # each is queued in memory as a task of the thread pool
DESIGN_EFFECT_RUNS = 60  # enough to estimate an interval's width to about 10%
# An ad's mean inverse propensity may differ from 1 by this much, for rounding, plus this many standard errors.
PROPENSITY_TOLERANCE = 0.1
PROPENSITY_STANDARD_ERRORS = 5


class Matches(NamedTuple):
    """The rows in which one run of the agent selected the logged ad."""

    rows: np.ndarray
    is_accepted: np.ndarray  # by match: whether rejection sampling accepted it


def evaluate_logged(
    agent: str,
    item: ArrayLike,
    click: ArrayLike,
    propensity: ArrayLike,
    runs: int = 100,
    *,
    seed: int = 0,
    progress: Progress = ignore_progress,
    **params: Any,
) -> dict[str, Any]:
    """Estimate an agent's click rate from the log of another policy, by rejection sampling and by SNIPS.

    Args:
        agent: The name of an ad agent, such as "thompson".
        item: The ad that each row showed, by any name or number.
        click: Whether each row was clicked, as 0 or 1.
        propensity: The probability with which the logging policy showed that ad in that row.
        runs: The number of passes over the log, each with an untrained agent and its own random stream.
        seed: The random seed.
        progress: Called with the number of rows processed.
        params: The agent's parameters, such as `epsilon=0.05`.

    Returns:
        The `agent` and its `params`; `matched` and `clicks`, the matching rows and their clicks in the mean run;
        `kept`, the rows that it learned from; and two estimates of its CTR over that many impressions online.
        Each has a `ctr`, its 95% `interval`, and its effective sample size in `rows`.

        - `replay`: Each matching row is kept with a probability proportional to 1 / propensity.
          The estimate is the CTR of the rows kept.
        - `snips` (self-normalised inverse propensity scoring): Every matching row counts, with the weight
          1 / propensity. The estimate is their weighted CTR.
    """
    ads, logged_ad = np.unique(item, return_inverse=True)
    click = np.asarray(click)
    propensity = np.asarray(propensity, float)
    _validate_log(logged_ad, click, propensity)
    _validate_propensities(logged_ad, propensity)
    if not 1 <= runs <= MAX_RUNS:
        raise InputError(f"`runs=` must be at least 1 and at most {MAX_RUNS:,}, not {runs}")

    clicked = click.astype(bool)
    row_count = len(clicked)
    min_propensity = propensity.min()
    accept_probability = min_propensity / propensity
    expected_accepted = max(round(row_count * min_propensity), 1)  # independent of the agent's selections
    prototype = AdAgent(agent, len(ads), impressions=expected_accepted, **params)
    rows_per_call = max(WORK_PER_CALL // len(ads), 1)

    match_counts = np.zeros(row_count, np.int32)
    accept_counts = np.zeros(row_count, np.int32)
    processed_rows = 0
    lock = Lock()

    def replay_run(run_index: int, stop: Event) -> None:
        nonlocal processed_rows
        arrays = prototype.copy_arrays(create_stream(seed, run_index))
        for start in range(0, row_count, rows_per_call):
            if stop.is_set():
                break
            chunk = slice(start, start + rows_per_call)
            matches = _replay_log(arrays, logged_ad[chunk], clicked[chunk], accept_probability[chunk])
            accepted_rows = start + matches.rows[matches.is_accepted]
            with lock:
                match_counts[start + matches.rows] += 1
                accept_counts[accepted_rows] += 1
                processed_rows += len(clicked[chunk])
                progress(f"Running {agent}", processed_rows, runs * row_count)

    map_runs(replay_run, runs, f"Running {agent}", ignore_progress)
    # All runs share the same clicks, so they are correlated, and an interval over runs would be too narrow.
    # Instead, each row is weighted by the number of runs that used it, and the interval is over rows.
    rates = np.bincount(logged_ad[clicked], minlength=len(ads)) / np.bincount(logged_ad)
    design_effect = _measure_design_effect(prototype, rates, expected_accepted, seed, progress)
    return {
        "agent": agent,
        "params": prototype.params,
        "matched": float(match_counts.sum() / runs),
        "clicks": float(match_counts[clicked].sum() / runs),
        "kept": float(accept_counts.sum() / runs),
        "regret": None,  # the true rates are unknown
        "replay": estimate_weighted_ctr(clicked, accept_counts, design_effect),
        "snips": estimate_weighted_ctr(clicked, match_counts / propensity, design_effect),
    }


def _measure_design_effect(agent: AdAgent, rates: np.ndarray, impressions: int, seed: int, progress: Progress) -> float:
    """Return the ratio of the variance of `agent`'s CTR to that of `impressions` independent Bernoulli trials.

    Early outcomes influence a learning agent's later selections, which inflates the variance. The ratio is measured in
    online simulations on `rates`, the click rates estimated from the log.
    """
    if agent.name == "random":
        return 1.0
    rng = create_stream(seed, MAX_RUNS)  # No pass over the log uses this index.
    impressions_per_call = max(WORK_PER_CALL // len(rates), 1)
    clicks = np.zeros(DESIGN_EFFECT_RUNS)
    for run in range(DESIGN_EFFECT_RUNS):
        arrays = agent.copy_arrays(rng)
        for start in range(0, impressions, impressions_per_call):
            clicks[run] += _simulate_clicks(arrays, rates, min(impressions_per_call, impressions - start))
        progress(f"Estimating the intervals of {agent.name}", run + 1, DESIGN_EFFECT_RUNS)
    ctr = clicks / impressions
    independent_variance = ctr.mean() * (1 - ctr.mean()) / impressions
    return max(float(ctr.var(ddof=1) / independent_variance), 1.0) if independent_variance else 1.0


@jit()
def _simulate_clicks(agent: AgentArrays, rates: np.ndarray, impressions: int) -> int:
    settings, counts, rng = agent
    clicks = 0
    for _ in range(impressions):
        ad = select(settings, counts, rng)
        click = sample_uniform(rng) < rates[ad]
        update(settings, counts, ad, click)
        clicks += click
    return clicks


@jit()
def _replay_log(agent: AgentArrays, logged_ad: np.ndarray, clicked: np.ndarray, accept_rate: np.ndarray) -> Matches:
    """Run `agent` over the logged rows, and return the matches. A rejected row leaves its counts unchanged."""
    settings, counts, rng = agent
    rows = np.empty(len(logged_ad), np.int64)
    is_accepted = np.empty(len(logged_ad), np.bool_)
    match_count = 0
    ad = 0
    for row in range(len(logged_ad)):
        ad = select_or_reject(settings, counts, rng, logged_ad[row], ad)
        if ad != logged_ad[row]:
            continue
        rows[match_count] = row
        is_accepted[match_count] = sample_uniform(rng) < accept_rate[row]
        if is_accepted[match_count]:
            record_selection(settings, counts, ad)
            update(settings, counts, ad, clicked[row])
        match_count += 1
    return Matches(rows[:match_count], is_accepted[:match_count])


def _validate_log(logged_ad: np.ndarray, click: np.ndarray, propensity: np.ndarray) -> None:
    if not logged_ad.shape == click.shape == propensity.shape or click.ndim != 1 or click.size == 0:
        shapes = f"{logged_ad.shape}, {click.shape} and {propensity.shape}"
        raise InputError(f"item, click and propensity must be non-empty columns of one length, not of shapes {shapes}")
    _validate_column("click", click, (click == 0) | (click == 1), "0 or 1")
    _validate_column("propensity", propensity, (propensity > 0) & (propensity <= 1), "above 0 and at most 1")


def _validate_propensities(logged_ad: np.ndarray, propensity: np.ndarray) -> None:
    """Raise `InputError` unless each ad's Σ(1 / propensity) / rows is near its expectation, which is 1."""
    row_count = len(logged_ad)
    ratio = np.bincount(logged_ad, 1 / propensity) / row_count
    # A low sum may lack rare rows of high weight, so its variance is bounded by the log's smallest propensity.
    variance = np.where(ratio > 1, np.bincount(logged_ad, propensity**-2) / row_count, 1 / propensity.min()) / row_count
    excess = np.abs(ratio - 1) - PROPENSITY_TOLERANCE - PROPENSITY_STANDARD_ERRORS * np.sqrt(variance)
    if excess.max() > 0:
        raise InputError(
            "the propensities cannot be true: for each ad, Σ(1/propensity) / rows must be near 1, but it is "
            f"{ratio.min():.2g} to {ratio.max():.2g}. Log the probability of the ad that was shown, and keep all "
            'rows of a period in which every ad could be shown; or rank the ads with `columns={"propensity": ""}`'
        )


def _validate_column(name: str, column: np.ndarray, is_valid: np.ndarray, requirement: str) -> None:
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(f"the {name} of row {index} is {column[index]}, but must be {requirement}")
