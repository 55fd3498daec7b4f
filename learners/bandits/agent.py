"""The registry of ad agents, and `AdAgent`, which runs one step by step and serializes its state."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from learners.bandits import rules
from learners.bandits.ad_report import Ad, CountsByAd, parse_counts
from rtbcore import InputError
from rtbcore.data.datasets.ad_scenarios import MAX_ADS
from rtbcore.stats.random_streams import create_stream
from rtbcore.utils.files import compute_checksum, validate_checksum, validate_keys

STATE_VERSION = 4
STATE_KEYS = ("version", "name", "params", "ads", "retired", "settings", "counts", "stream", "adjusts_totals")
SAVED_COUNTS = slice(rules.SCRATCH)  # all rows but the scratch row
FIXED_SETTINGS = slice(rules.ALPHA)  # the elements that the agent's name and parameters determine
HALF_LIVES_PER_RUN = 10  # the default. Drift decorrelates in a fifth of a run; counts must decay faster


class AgentSpec(NamedTuple):
    """The selection rule and the default parameters of an ad agent."""

    rule: int
    defaults: dict[str, Any]


UNIFORM_PRIOR = {"alpha": 1.0, "beta": 1.0, "fit_prior": False}
AD_AGENTS = {
    "thompson": AgentSpec(rules.THOMPSON, UNIFORM_PRIOR),
    "thompson-thesis": AgentSpec(rules.THESIS, {}),
    "thompson-discounted": AgentSpec(rules.THOMPSON, UNIFORM_PRIOR | {"half_life": None}),
    "ucb": AgentSpec(rules.UCB, {"c": 2.0}),
    "epsilon-greedy": AgentSpec(rules.EPSILON_GREEDY, {"epsilon": 0.1}),
    "softmax": AgentSpec(rules.SOFTMAX, {"power": 2.0}),
    "random": AgentSpec(rules.RANDOM, {}),
}

# The minimum and maximum of each parameter. The large maxima only keep the arithmetic finite.
PARAMETER_RANGES = {
    "alpha": (0.01, 1e12),  # under a weaker prior, draws underflow to zero
    "beta": (0.01, 1e12),
    "fit_prior": (0, 1),
    "half_life": (1, 1e15),  # in updates
    "c": (0, 1e6),
    "epsilon": (0, 1),
    "power": (0, 1e6),
}


def parameters(name: str) -> dict[str, Any]:
    """Return the parameters of the ad agent `name`, with their default values."""
    if name not in AD_AGENTS:
        raise InputError(f"unknown ad agent {name!r}: choose from {', '.join(AD_AGENTS)}")
    return AD_AGENTS[name].defaults


class AdAgent:
    """A bandit agent: `select` an ad, show it, and `update` when its outcome arrives, after any delay.

    Args:
        name: One of `AD_AGENTS`, such as "thompson".
        ads: The ads' names, or their count, in which case they are numbered from 0.
        impressions: The total number of impressions. "softmax" requires it, and it sets the default `half_life`.
        seed: The seed of the agent's random stream.
        params: Overrides of the defaults in `parameters(name)`.

    Example:
        >>> agent = AdAgent("epsilon-greedy", ads=["red", "blue"], epsilon=0.05)
        >>> ad = agent.select()
        >>> agent.update(ad, click=1)
    """

    def __init__(
        self, name: str, ads: int | Iterable[Ad], *, impressions: int | None = None, seed: int = 0, **params: Any
    ) -> None:
        if isinstance(ads, str):
            raise InputError(f"`ads=` takes a number or a list of names, not the string {ads!r}")
        if isinstance(ads, Iterable):
            self._set_ads([_parse_ad_name(ad) for ad in ads])
        else:
            validate_ad_count(ads)
            self._set_ads(range(ads))
        self._retired: set[Ad] = set()
        horizon = impressions or 0
        self.name = name
        self.params = _resolve_params(name, params, horizon)
        self.settings = _build_settings(name, self.params, horizon)
        self.counts = np.zeros((rules.COUNTS_ROW_COUNT, len(self.ads)))
        self.rng = create_stream(seed)
        self.adjusts_totals = True

    @classmethod
    def from_counts(cls, name: str, counts: CountsByAd, **options: Any) -> AdAgent:
        """Create the agent `name`, initialized with `counts`: (impressions, clicks) by ad name.

        `options` are the arguments of `AdAgent`; there, `impressions` is the number of future impressions.
        """
        agent = cls(name, counts, **options)
        agent.update_totals(counts)
        return agent

    def select(self) -> Ad:
        """Return the ad to show next."""
        return self.ads[rules.select(self.settings, self.counts, self.rng)]

    def update(self, ad: Ad, click: float) -> None:
        """Record one impression of `ad`, with `click` 1 or 0. The outcome of a retired ad is ignored."""
        if click not in (0, 1):
            raise InputError(f"click must be 0 or 1, not {click!r}")
        try:
            column: int | None = self._columns[ad]  # the fast path, which avoids a call
        except (KeyError, TypeError):
            column = self._find_column(ad)
        if column is not None:
            rules.update(self.settings, self.counts, column, bool(click))

    def update_totals(self, counts: CountsByAd) -> None:
        """Record a period's `counts`, (impressions, clicks) by ad. After an error, the agent is unchanged.

        Pass all ads of a period in one call: they are compared with each other, so that a period in which all rates
        are high or low favours none. If `adjusts_totals` is False, as in a state of version 1 to 3, counts are summed.
        """
        impressions = np.zeros(len(self.ads))
        clicks = np.zeros(len(self.ads))
        for ad, ad_impressions, ad_clicks in zip(counts, *parse_counts(counts), strict=True):
            column = self._find_column(ad)
            if column is not None:
                impressions[column] = ad_impressions
                clicks[column] = ad_clicks
        rules.update_totals(self.settings, self.counts, impressions, clicks, self.adjusts_totals)

    def add(self, ad: Ad) -> None:
        """Add `ad` to the candidates. A previously retired ad restarts with zero counts."""
        ad = _parse_ad_name(ad)
        self._set_ads([*self.ads, ad])
        self._retired.discard(ad)
        self.counts = np.column_stack([self.counts, np.zeros(rules.COUNTS_ROW_COUNT)])

    def retire(self, ad: Ad) -> None:
        """Remove `ad` and discard its counts. The other ads keep their names, even numeric ones."""
        column = self._find_column(ad)
        if column is None:
            return
        if len(self.ads) == 1:
            raise InputError(f"{ad!r} is the last ad; add another before you retire it")
        retired = self.ads[column]
        self._set_ads([other for other in self.ads if other != retired])
        self._retired.add(retired)
        self.counts = np.ascontiguousarray(np.delete(self.counts, column, axis=1))

    def _set_ads(self, ads: Iterable[Ad]) -> None:
        names = tuple(ads)
        validate_ad_count(len(names))
        columns = {ad: column for column, ad in enumerate(names)}
        if len(columns) < len(names):
            duplicate = next(ad for column, ad in enumerate(names) if columns[ad] != column)
            raise InputError(f"there is already an ad named {duplicate!r}")
        self.ads = names
        self._columns = columns  # column indices in `counts`

    def _find_column(self, ad: Ad) -> int | None:
        """Return the column index of `ad` in `counts`, or None if it is retired."""
        ad = _parse_ad_name(ad)
        if ad in self._columns or ad in self._retired:
            return self._columns.get(ad)
        if self.ads == tuple(range(len(self.ads))):
            raise InputError(f"there is no ad {ad!r}: the ads are the numbers from 0 to {len(self.ads) - 1}")
        raise InputError(f"there is no ad {ad!r}; add it first")

    def copy_arrays(self, rng: np.ndarray) -> rules.AgentArrays:
        """Return a copy of the agent's arrays for one compiled run, with the random stream `rng`."""
        return rules.AgentArrays(self.settings.copy(), self.counts.copy(), rng)

    def state(self) -> dict[str, Any]:
        """Return the agent's complete state as JSON-serializable values, with a checksum."""
        state = {
            "version": STATE_VERSION,
            "name": self.name,
            "params": dict(self.params),
            "ads": list(self.ads),
            "retired": sorted(self._retired, key=repr),
            "settings": self.settings.tolist(),
            "counts": self.counts[SAVED_COUNTS].tolist(),
            "stream": str(self.rng[0]),  # a string, since many JSON parsers round 64-bit integers
            "adjusts_totals": bool(self.adjusts_totals),
        }
        return state | {"sha256": compute_checksum(state)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> AdAgent:
        """Restore an agent from `state`, the result of `state()`. It continues exactly as the original would."""
        try:
            state = _migrate_state(state)
            validate_keys(state, STATE_KEYS)
            counts = np.array(state["counts"], np.float64)
            settings = np.array(state["settings"], np.float64)
            agent = cls(state["name"], state["ads"], impressions=settings[rules.HORIZON], **state["params"])
            agent._retired = {_parse_ad_name(ad) for ad in state["retired"]}
            _validate_saved_arrays(settings, counts, initial_agent=agent)
            agent.settings[rules.ALPHA :] = settings[rules.ALPHA :]
            agent.counts[SAVED_COUNTS] = counts
            agent.rng[0] = int(state["stream"])
            agent.adjusts_totals = bool(state["adjusts_totals"])
        except (KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
            raise InputError(f"`state` is damaged, or is not the saved state of an ad agent: {error}") from error
        return agent


def _migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    """Convert a saved state of any version to the newest, once its checksum is verified and removed."""
    version = state["version"]
    if version not in range(1, STATE_VERSION + 1):
        raise ValueError(f"found version {version}; this rtb reads versions 1 to {STATE_VERSION}")
    validate_checksum(state, is_required=version >= 3)
    if version == 1:  # Version 1 has only numbered ads.
        state = state | {"ads": len(state["counts"][0]), "retired": []}
    if version <= 3:
        state = state | {"adjusts_totals": False}
    return {key: value for key, value in state.items() if key != "sha256"} | {"version": STATE_VERSION}


def validate_ad_count(ad_count: int) -> None:
    """Raise `InputError` unless `ad_count` is from 1 to `MAX_ADS`."""
    if not 1 <= ad_count <= MAX_ADS:
        raise InputError(f"there must be 1 to {MAX_ADS:,} ads, not {ad_count}")


def _parse_ad_name(ad: Ad) -> str | int:
    """Return `ad` as a str or an int, so that it survives a JSON round trip."""
    if isinstance(ad, str):
        return str(ad)
    try:
        return operator.index(ad)
    except TypeError:
        raise InputError(f"an ad's name must be a string or an integer, not {ad!r}") from None


def _resolve_params(name: str, overrides: dict[str, Any], horizon: int) -> dict[str, Any]:
    """Validate the `overrides` parameters of the agent `name`, and add the defaults. `horizon` is in impressions."""
    defaults = parameters(name)
    if unknown := overrides.keys() - defaults.keys():
        raise InputError(f"{name} has no parameter {min(unknown)}; it has {', '.join(defaults) or 'none'}")
    params = defaults | overrides

    has_horizon = horizon > 0
    if name == "softmax" and not has_horizon:
        raise InputError(f"{name} requires the number of impressions")
    if "half_life" in params and params["half_life"] is None:
        if not has_horizon:
            raise InputError(f"{name} requires the number of impressions, or a half_life")
        params["half_life"] = max(horizon / HALF_LIVES_PER_RUN, 1)

    for key, value in params.items():
        minimum, maximum = PARAMETER_RANGES[key]
        if not minimum <= value <= maximum:
            raise InputError(f"{name}: {key} must be between {minimum:g} and {maximum:g}, not {value}")
    return params


def _build_settings(name: str, params: dict[str, Any], horizon: int) -> np.ndarray:
    prior = UNIFORM_PRIOR | params
    half_life = params.get("half_life", math.inf)
    settings = np.zeros(rules.SETTINGS_SIZE)
    settings[rules.RULE] = AD_AGENTS[name].rule
    for key in ("c", "epsilon", "power"):  # an agent has one of them at most
        if key in params:
            settings[rules.EXPLORATION] = params[key]
    settings[rules.HORIZON] = horizon
    settings[rules.DECAY] = 0.5 ** (1 / half_life)
    settings[rules.FITS_PRIOR] = prior["fit_prior"]
    settings[rules.ALPHA] = prior["alpha"]
    settings[rules.BETA] = prior["beta"]
    return settings


def _validate_saved_arrays(settings: np.ndarray, counts: np.ndarray, initial_agent: AdAgent) -> None:
    """Raise `ValueError` unless `initial_agent` can reach `settings` and `counts`. Compiled rules check nothing."""
    for name, array in (("counts", counts), ("settings", settings)):
        if not (is_valid := np.isfinite(array) & (array >= 0)).all():
            raise ValueError(f"{name} contains {array[~is_valid][0]}; expected finite numbers >= 0")
    if settings.shape != initial_agent.settings.shape or counts.shape != initial_agent.counts[SAVED_COUNTS].shape:
        raise ValueError(f"settings or counts have the wrong shape: {settings.shape} and {counts.shape}")
    if not np.allclose(settings[FIXED_SETTINGS], initial_agent.settings[FIXED_SETTINGS]):
        raise ValueError(f"settings do not match the name {initial_agent.name!r} and the params {initial_agent.params}")
    if settings[rules.ALPHA] == 0 or settings[rules.BETA] == 0:
        raise ValueError(f"the prior is Beta({settings[rules.ALPHA]:g}, {settings[rules.BETA]:g}); both must be > 0")
    if (counts[rules.CLICKS] > counts[rules.TRIALS]).any():
        raise ValueError("counts has more clicks than impressions")
