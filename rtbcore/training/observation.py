"""The observations of a policy. Training and replay share this module, so that they agree.

`create_flight_stats` creates a record for each flight, which `write_observation` updates after each episode. Saved
policies depend on the order of an observation's entries.
"""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rtbcore.auction.totals import Totals
from rtbcore.hindsight.spend_curve import SpendCurve
from rtbcore.utils.jit import jit, jit_inner

ObservationKind = Literal["level-aware", "scale-free", "forecast", "paper"]


class ScaleFreeObservation(NamedTuple):
    """Ratios only, so that one policy serves all campaigns and budgets. Each is scaled to a magnitude of about 1.

    The pace is the remaining budget per remaining auction.
    """

    traffic_left: float  # from 1 at the flight's start to -1 at its end
    urgency: float  # rises steeply in the last few episodes
    log_pace: float  # over the pace at the start
    log_lam: float  # over λ₀
    log_elasticity: float  # of spend to λ, on the training log
    noise: float  # of an episode's spend: large where it wins few auctions
    win_rate: float  # in the last episode
    overspend_last: float  # the last episode's spend against the pace: see `_compute_overspend`
    # The same over three windows of recent episodes, and how far log λ is above its mean in each.
    overspend_short: float
    lam_rise_short: float
    overspend_medium: float
    lam_rise_medium: float
    overspend_long: float
    lam_rise_long: float


class LevelObservation(NamedTuple):
    """The entries that follow a `ScaleFreeObservation` in the kind "level-aware". `pctr_level.py` writes them."""

    # The excess of the last episode's pCTR level over its mean in each window.
    level_rise_short: float
    level_rise_medium: float
    level_rise_long: float
    level_rise_whole: float
    # The root mean squared error of a window's mean as a prediction of the next level.
    level_error_short: float
    level_error_long: float
    # The log of cost / (value / λ), over that on the training log. It is high where spend is elastic, as at a floor.
    paid_share_short: float
    paid_share_long: float
    pending_lam_rise: float  # from the reported log λ to the mean of those whose outcome has not arrived


class ForecastObservation(NamedTuple):
    """The entries that follow a `ScaleFreeObservation` in the kind "forecast". `update_plan` writes them.

    An entry named for a window is 4 times the rise in log λ if the plan used only that window.
    """

    plan_step: float  # from the λ last reported to the planned one, in the same unit
    traffic_last: float
    traffic_short: float
    traffic_medium: float
    traffic_whole: float
    traffic_trend: float  # above 0 where the latest requests have predicted the next ones best
    price_shift: float  # above 0 where the same bids spend more than on the training log
    prices_last: float
    prices_short: float
    prices_long: float
    prices_whole: float
    price_trend: float
    price_noise: float  # how far episodes' costs have been from the predictions
    steepness: float  # above 0 where spend is more elastic to λ than on the training log, as behind a floor
    pending_share: float  # twice the share of the budget left that unreported episodes are expected to have spent
    cap_room: float  # above 0 while a click costs less than the cap


class PaperObservation(NamedTuple):
    """The seven entries of Yakovleva et al., each normalized by a constant of the flight."""

    t: float
    budget_left: float
    episodes_left: float
    beta: float  # the share of the budget it started with that the last episode spent
    cpm: float
    win_rate: float
    value: float


OBSERVATION_NAMES = {
    "level-aware": ScaleFreeObservation._fields + LevelObservation._fields,
    "scale-free": ScaleFreeObservation._fields,
    "forecast": ScaleFreeObservation._fields + ForecastObservation._fields,
    "paper": PaperObservation._fields,
}
EXTRAS_START = len(ScaleFreeObservation._fields)
OBSERVATION_LIMIT = 8.0  # entries are clipped to ± this, so that an outlier flight cannot dominate a gradient

SHORT, MEDIUM, LONG = range(3)  # the windows of recent episodes
DECAYS = (0.6, 0.85, 0.96)  # of each window's sums, per episode: they cover about 2, 7 and 25 episodes
LAM_RISE_SCALE = 3  # Steps of λ are small, so they are scaled up.
WINS_WINDOW = 5  # episodes in the running mean of the wins, enough for their order of magnitude
ELASTICITY_RANGE = 1.5  # the slope is taken between spends this many times lower and higher, to smooth the curve

FLIGHT_STATS = np.dtype(
    [
        # Fixed when the flight starts.
        ("lam0", float),  # the λ that would have spent the budget on the training log
        ("budget", float),  # ticks
        ("auctions", float),
        ("episodes", float),
        ("elasticity", float),  # the percent by which spend falls when λ rises by one percent
        ("mean_price", float),  # the training log's mean, in ticks
        ("baseline_value", float),  # of an episode at λ₀ on the training log
        # Changed by each episode.
        ("lam", float),
        ("mean_wins", float),
        # Decayed sums, by window.
        ("recent_auctions", float, len(DECAYS)),
        ("recent_cost", float, len(DECAYS)),
        ("recent_log_lam", float, len(DECAYS)),  # log(λ / λ₀), counted once for each auction
    ],
    align=True,
)
FlightStats: TypeAlias = Any  # one record of FLIGHT_STATS; compiled code reads its fields as attributes


def get_observation_names(kind: ObservationKind = "scale-free", lookalike: str | None = None) -> tuple[str, ...]:
    """Return the names of the entries of an observation of `kind`. A `lookalike` variant adds the weight won."""
    names = OBSERVATION_NAMES[kind]
    return (*names, "lookalike_weight") if lookalike else names


def create_flight_stats(curve: SpendCurve, budgets: np.ndarray, auctions: np.ndarray, episodes: int) -> np.ndarray:
    """Return a FLIGHT_STATS for each entry of `budgets` (ticks) and `auctions`. `curve` is the training log's."""
    rates = budgets / auctions
    log_lams = np.log(curve.lam)
    baseline_values = np.interp(rates, curve.cost, curve.value) * auctions / episodes

    stats = np.zeros(len(rates), FLIGHT_STATS)
    stats["lam0"] = np.exp(np.interp(rates, curve.cost, log_lams))
    stats["lam"] = stats["lam0"]
    stats["auctions"] = auctions
    stats["episodes"] = episodes
    stats["elasticity"] = _compute_elasticity(curve, log_lams, rates)
    # These three are divisors, so none may be zero.
    stats["budget"] = np.maximum(budgets, 1)
    stats["mean_price"] = curve.price or 1
    stats["baseline_value"] = np.maximum(baseline_values, 1e-30)
    return stats


def _compute_elasticity(curve: SpendCurve, log_lams: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Return −d log spend / d log λ where `curve` spends `rates` ticks per auction."""
    rates = np.minimum(rates, curve.price / ELASTICITY_RANGE)  # no λ spends more than the mean price
    at_low_spend = np.interp(rates / ELASTICITY_RANGE, curve.cost, log_lams)
    at_high_spend = np.interp(rates * ELASTICITY_RANGE, curve.cost, log_lams)
    log_lam_change = np.maximum(at_low_spend - at_high_spend, 0.1)  # a step in the curve would make it zero
    return 2 * math.log(ELASTICITY_RANGE) / log_lam_change


@jit()
def write_observation(
    out: np.ndarray,
    stats: FlightStats,
    is_paper: bool,
    t: int,
    budget_left: int,
    auctions_left: int,
    auctions: int,
    won: Totals,
) -> None:
    """Add an episode to `stats`, and write the resulting observation to the start of `out`.

    Args:
        is_paper: Whether to write a `PaperObservation`, and not a `ScaleFreeObservation`.
        t: The number of episodes done. At 0 there is no last episode, and `auctions` and `won` are zero.
        budget_left: In ticks.
        auctions_left: Those that `budget_left` has to cover.
        auctions: The number in the last episode.
        won: What the last episode won.
    """
    if is_paper:
        write_clipped(out, _build_paper_observation(stats, t, budget_left, auctions, won))
    else:
        log_lam = math.log(stats.lam / stats.lam0)
        _update_stats(stats, t, log_lam, auctions, won)
        write_clipped(out, _build_scale_free_observation(stats, t, log_lam, budget_left, auctions_left, auctions, won))


@jit_inner(forceinline=True)
def write_clipped(out: np.ndarray, observation: tuple[float, ...]) -> None:
    """Write `observation` to the start of `out`, clipped to ±OBSERVATION_LIMIT."""
    for index in range(len(observation)):
        out[index] = min(max(observation[index], -OBSERVATION_LIMIT), OBSERVATION_LIMIT)


@jit_inner(forceinline=True)
def _build_paper_observation(
    stats: FlightStats, t: int, budget_left: int, auctions: int, won: Totals
) -> PaperObservation:
    return PaperObservation(
        t=t / stats.episodes,
        budget_left=budget_left / stats.budget,
        episodes_left=1 - t / stats.episodes,
        beta=won.cost / max(budget_left + won.cost, 1),
        cpm=won.cost / max(won.impressions, 1) / stats.mean_price,
        win_rate=won.impressions / max(auctions, 1),
        value=won.value / stats.baseline_value,
    )


@jit_inner(forceinline=True)
def _update_stats(stats: FlightStats, t: int, log_lam: float, auctions: int, won: Totals) -> None:
    """Add the last episode to the running mean and the decayed sums of `stats`. `log_lam` is log(λ / λ₀)."""
    stats.mean_wins += (won.impressions - stats.mean_wins) / min(max(t, 1), WINS_WINDOW)
    for window, decay in enumerate(DECAYS):
        stats.recent_auctions[window] = decay * stats.recent_auctions[window] + auctions
        stats.recent_cost[window] = decay * stats.recent_cost[window] + won.cost
        stats.recent_log_lam[window] = decay * stats.recent_log_lam[window] + auctions * log_lam


@jit_inner(forceinline=True)
def _build_scale_free_observation(
    stats: FlightStats, t: int, log_lam: float, budget_left: int, auctions_left: int, auctions: int, won: Totals
) -> ScaleFreeObservation:
    initial_pace = stats.budget / stats.auctions
    pace = budget_left / max(auctions_left, 1) + 1e-3 * initial_pace  # above zero, so that it has a logarithm
    return ScaleFreeObservation(
        traffic_left=2 * auctions_left / stats.auctions - 1,
        urgency=2 / math.sqrt(max(stats.episodes - t, 1)),
        log_pace=math.log(pace / initial_pace),
        log_lam=log_lam,
        log_elasticity=math.log(stats.elasticity),
        noise=4 / math.sqrt(4 + stats.mean_wins),  # a count's relative error is 1 / √count; this is 2 with no wins
        win_rate=won.impressions / max(auctions, 1),
        overspend_last=_compute_overspend(won.cost, auctions, pace),
        overspend_short=_compute_overspend(stats.recent_cost[SHORT], stats.recent_auctions[SHORT], pace),
        lam_rise_short=_compute_lambda_rise(stats, SHORT, log_lam),
        overspend_medium=_compute_overspend(stats.recent_cost[MEDIUM], stats.recent_auctions[MEDIUM], pace),
        lam_rise_medium=_compute_lambda_rise(stats, MEDIUM, log_lam),
        overspend_long=_compute_overspend(stats.recent_cost[LONG], stats.recent_auctions[LONG], pace),
        lam_rise_long=_compute_lambda_rise(stats, LONG, log_lam),
    )


@jit_inner()
def _compute_overspend(cost: float, auctions: float, pace: float) -> float:
    """Return about 2 log(`cost` / `auctions` / `pace`): 0 on pace, and positive when overspending."""
    if auctions <= 0:
        return 0.0
    ratio = cost / auctions / pace
    return 2 * math.log((ratio + 0.1) / 1.1)  # the 0.1 keeps it finite when nothing was spent


@jit_inner(forceinline=True)
def _compute_lambda_rise(stats: FlightStats, window: int, log_lam: float) -> float:
    """Return the excess of `log_lam` over its mean in `window`: how much of its overspend is already corrected."""
    if stats.recent_auctions[window] <= 0:
        return 0.0
    mean_log_lam = stats.recent_log_lam[window] / stats.recent_auctions[window]
    return LAM_RISE_SCALE * (log_lam - mean_log_lam)
