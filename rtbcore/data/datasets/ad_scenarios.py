"""The ad-selection problem: K ads with unknown click rates."""

import numpy as np
from numpy.typing import ArrayLike

from rtbcore.utils.errors import InputError

MAX_ADS = 100_000  # More is rejected as an input error, since every run keeps counts per ad.

# Each ad's click rate in Haider (2023), tables 5.1, 5.3, 5.5 and 5.7. Its ads are numbered from 0.
SCENARIOS = {
    "exponential": (0.2033, 0.2739, 0.1744, 0.1125, 0.0895, 0.0641, 0.0271, 0.0126, 0.0070, 0.0064),
    "normal": (0.0077, 0.0075, 0.0181, 0.0664, 0.1226, 0.1655, 0.1896, 0.1724, 0.1248, 0.0833),
    "uniform": (0.0439655, 0.067294, 0.0738288, 0.0812741, 0.09643,
                0.1109635, 0.1166841, 0.1275792, 0.1208581, 0.0866658),
    "weibull": (0.2897, 0.3623, 0.2252, 0.0905, 0.0281, 0.0039, 5.69e-6, 9.16e-14, 6.19e-27, 1.75e-45),
}  # fmt: skip

# The scenario `rare` is ours, and closer to display advertising: many ads, each with a log-normal rate near 0.1%.
RARE_AD_COUNT = 200
RARE_MEDIAN_RATE = 0.001
RARE_LOG_STD = 0.5  # the standard deviation of the log of the rate


def resolve_click_rates(scenario: str | None = None, ctr: ArrayLike | None = None) -> np.ndarray:
    """Return each ad's click probability, from exactly one of `scenario` and `ctr`.

    Args:
        scenario: A name in `SCENARIOS`, or "rare", in any letter case.
        ctr: Rates of your own, each from 0 to 1.
    """
    if scenario is not None and ctr is None:
        return _get_scenario_rates(scenario)
    if ctr is not None and scenario is None:
        return _parse_rates(ctr)
    raise InputError("give either a scenario or click rates")


def _get_scenario_rates(scenario: str) -> np.ndarray:
    name = scenario.lower()
    if name == "rare":
        rng = np.random.default_rng(0)  # the same ads, whatever the seed of the run
        return rng.lognormal(np.log(RARE_MEDIAN_RATE), RARE_LOG_STD, RARE_AD_COUNT)
    if name not in SCENARIOS:
        raise InputError(f"unknown scenario {scenario!r}: choose from {', '.join(SCENARIOS)}, rare")
    return np.array(SCENARIOS[name])


def _parse_rates(ctr: ArrayLike) -> np.ndarray:
    rates = np.array(ctr, np.float64)
    if rates.ndim != 1 or not 1 <= len(rates) <= MAX_ADS:
        raise InputError(f"give a list of 1 to {MAX_ADS:,} click rates; got shape {rates.shape}")
    is_valid = (rates >= 0) & (rates <= 1)
    if not is_valid.all():
        ad = is_valid.argmin()
        raise InputError(f"the click rate of ad {ad} is {rates[ad]}, but must be between 0 and 1")
    return rates
