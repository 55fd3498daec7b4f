"""Bayesian ranking of ads within strata: adjusted rates, probabilities of being best and cheapest, and the verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from learners.bandits.ad_report import Ad, AdReport, CountsByAd, parse_counts
from learners.bandits.agent import validate_ad_count
from learners.bandits.posteriors import Prior, compare_correlated_posteriors, compute_pooled_log_odds
from learners.bandits.strata import AdEffects, Cells, find_groups, fit_ad_effects
from rtbcore import InputError
from rtbcore.intervals import LOWER_QUANTILE, UPPER_QUANTILE

DECISION_PROBABILITY = 0.95
DECISION_MIN_IMPRESSIONS = 100  # of the leader. With fewer, the prior dominates its probability of being best
COST_UNITS_PER_ACTION = 1e4  # so many that the binomial model of actions in cost units is a Poisson model


@dataclass(frozen=True)
class AdGroup:
    """Ads that share strata, directly or through other ads, so that the data can compare them.

    Attributes:
        indices: The ads' indices in the ranking. The first is the group's leader.
        decided: Whether the first of several ads is best with a probability of at least 95%, on at least 100
            impressions.
        prior: The beta prior of every rate in the group.
        dispersion: The factor by which the rows vary more than binomial counts, at least 1.
        cheapest: The index of the ad that most probably has the lowest cost per action, or None without costs.
    """

    indices: range
    decided: bool
    prior: Prior
    dispersion: float
    cheapest: int | None


@dataclass(frozen=True)
class AdRanking:
    """Ads by group, and then in descending order of their probability of being best. Arrays have one element per ad.

    Rates are adjusted to the average traffic of the ad's group. Probabilities and losses are within that group.

    Attributes:
        ads: The ads' names.
        groups: The groups of comparable ads, in descending order of impressions.
        impressions: The observed impressions.
        clicks: The observed clicks or other actions.
        effective_impressions: The impressions on average traffic that would be as informative as the ad's rows.
        effective_clicks: The clicks in those impressions. With one stratum, both equal the observed counts.
        alpha: The first parameter of the adjusted rate's beta posterior.
        beta: The second parameter of that posterior.
        chance_best: The probability of having the highest rate.
        loss: The expected loss against the best ad from showing only this ad, in clicks per impression.
        cost: The observed cost, or None without costs.
        chance_cheapest: The probability of having the lowest cost per action within strata, which is NaN for an ad
            that cost nothing; or None without costs.
    """

    ads: list[Ad]
    groups: list[AdGroup]
    impressions: np.ndarray
    clicks: np.ndarray
    effective_impressions: np.ndarray
    effective_clicks: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    chance_best: np.ndarray
    loss: np.ndarray
    cost: np.ndarray | None = None
    chance_cheapest: np.ndarray | None = None

    @property
    def prior(self) -> Prior:
        """The prior of the first group."""
        return self.groups[0].prior

    @property
    def decided(self) -> bool:
        """Whether all ads are comparable, and the first is best with a probability of at least 95%."""
        return len(self.groups) == 1 and self.groups[0].decided

    def to_dict(self) -> dict[str, Any]:
        """Return the `leader`, whether the test is `decided`, the `prior`, the `groups` and the `ads`' statistics.

        With several groups, the `leader` is None, and `next_share` preserves each group's share of the impressions.
        """
        from scipy.special import betaincinv

        estimate = self.alpha / (self.alpha + self.beta)
        group_indices = np.repeat(np.arange(len(self.groups)), [len(group.indices) for group in self.groups])
        ratio = self._compute_interval_variance_ratios(group_indices) if self.prior.fitted else 1
        low = betaincinv(self.alpha / ratio, self.beta / ratio, LOWER_QUANTILE)
        high = betaincinv(self.alpha / ratio, self.beta / ratio, UPPER_QUANTILE)
        if not self.prior.fitted:  # The interval must then contain the observed rate, even 0 or 1.
            low[self.clicks == 0] = 0
            high[self.clicks == self.impressions] = 1
        group_shares = np.bincount(group_indices, self.impressions) / self.impressions.sum()
        ads = [
            {
                "ad": str(ad),
                "group": int(group_indices[index]),
                "impressions": int(self.impressions[index]),
                "clicks": int(self.clicks[index]) if self.clicks[index].is_integer() else float(self.clicks[index]),
                "ctr": float(self.clicks[index] / self.impressions[index]) if self.impressions[index] else None,
                "estimate": float(estimate[index]),
                "interval": [float(low[index]), float(high[index])],
                "chance_best": float(self.chance_best[index]),
                "loss_per_thousand": float(1000 * self.loss[index]),
                "next_share": float(self.chance_best[index] * group_shares[group_indices[index]]),
                **self._describe_cost(index),
            }
            for index, ad in enumerate(self.ads)
        ]
        groups = [
            {
                "leader": str(self.ads[group.indices[0]]),
                "decided": group.decided,
                "dispersion": group.dispersion,
                "cheapest": None if group.cheapest is None else str(self.ads[group.cheapest]),
            }
            for group in self.groups
        ]
        leader = str(self.ads[0]) if len(groups) == 1 else None
        return {"leader": leader, "decided": self.decided, "prior": self.prior._asdict(), "groups": groups, "ads": ads}

    def _compute_interval_variance_ratios(self, group_indices: np.ndarray) -> np.ndarray:
        """Return each posterior's variance inflation by the sampling error of the prior's mean, which all ads share."""
        prior_weight = np.array([group.prior.alpha + group.prior.beta for group in self.groups])[group_indices]
        shrinkage = prior_weight / (prior_weight + self.effective_impressions)
        mean_variance = sum(
            1 / (np.bincount(group_indices, outcomes)[group_indices] + 0.5)
            for outcomes in (self.clicks, self.impressions - self.clicks)
        )
        return 1 + shrinkage * mean_variance / (1 / self.alpha + 1 / self.beta)

    def _describe_cost(self, index: int) -> dict[str, float | None]:
        if self.cost is None or self.chance_cheapest is None:
            return {}
        cost = float(self.cost[index])
        return {
            "cost": cost,
            "cost_per_action": cost / float(self.clicks[index]) if cost and self.clicks[index] else None,
            "chance_cheapest": None if np.isnan(self.chance_cheapest[index]) else float(self.chance_cheapest[index]),
        }


def rank_ads(counts: CountsByAd, *, fit_prior: bool | None = None) -> AdRanking:
    """Rank ads by their posterior probability of being best.

    Args:
        counts: Each ad's impressions and clicks, by its name. The result of `read_ads` is ranked within its strata.
        fit_prior: Whether to fit the prior to all ads (empirical Bayes), so that sampling error in a few clicks does
            not make a leader. That is the default. If False, the prior is uniform.

    Example:
        >>> ranking = rank_ads({"red": (9000, 90), "blue": (4000, 60)})
        >>> ranking.ads[0], ranking.decided
        ('blue', True)
    """
    if isinstance(counts, AdReport):
        impressions, clicks, *cost = counts.amounts
        scale = counts.design_effect
        rows = (counts.ad_index, counts.stratum, impressions / scale, clicks / scale, *cost)
        ranking = rank_ad_rows(list(counts), *rows, fit_prior=fit_prior)
        impressions, clicks = np.array([counts[ad] for ad in ranking.ads], float).T
        return replace(ranking, impressions=impressions, clicks=clicks)
    impressions, clicks = parse_counts(counts)
    return rank_ad_rows(list(counts), np.arange(len(counts)), None, impressions, clicks, fit_prior=fit_prior)


def rank_ad_rows(
    ads: Sequence[Ad],
    ad_index: ArrayLike,
    stratum: ArrayLike | None,
    impressions: ArrayLike,
    actions: ArrayLike,
    cost: ArrayLike | None = None,
    *,
    fit_prior: bool | None = None,
) -> AdRanking:
    """Rank ads from a report's rows, by the model log odds = ad effect + stratum effect, with overdispersion.

    Rows with the same ad and stratum are summed. Ads that share no stratum, directly or through other ads, are in
    different `groups` of the result, and the test is then not `decided`.

    Args:
        ads: The ads' names.
        ad_index: Each row's index into `ads`.
        stratum: Each row's stratum code, such as one for each day and placement; or None for a single stratum.
        impressions: Each row's impressions.
        actions: Each row's clicks or conversions, which may be fractional. An ad's sum is at most its impressions.
        cost: Each row's cost, in any one currency; or None.
        fit_prior: As in `rank_ads`.

    Example:
        >>> days = [1, 1, 2, 2]
        >>> ranking = rank_ad_rows(["old", "new"], [0, 1, 0, 1], days, [9000, 1000, 1000, 9000], [360, 60, 10, 135])
        >>> ranking.ads[0], ranking.decided
        ('new', True)
    """
    validate_ad_count(len(ads))
    cells, cell_costs = _sum_rows(len(ads), ad_index, stratum, impressions=impressions, actions=actions, cost=cost)
    ad_impressions, ad_clicks, ad_costs = (
        np.bincount(cells.ad, values, len(ads)) for values in (cells.impressions, cells.clicks, cell_costs)
    )
    if not ad_impressions.any():
        raise InputError("no ad has an impression, so there is nothing to compare")
    if (ad_clicks > ad_impressions).any():
        index = int((ad_clicks > ad_impressions).argmax())
        raise InputError(
            f"the ad {ads[index]!r} has {ad_clicks[index]:g} actions in {ad_impressions[index]:g} impressions; "
            "expected at most one action per impression"
        )

    group_of_ad = find_groups(cells.select(cells.impressions > 0), len(ads))
    alpha, beta, probability, loss, cheapest_probability = np.full((5, len(ads)), np.nan)
    effective_impressions, effective_clicks = np.zeros((2, len(ads)))
    order: list[int] = []
    groups = []
    for members, rows in zip(_split_indices(group_of_ad), _split_indices(group_of_ad[cells.ad]), strict=True):
        group_cells = cells.select(rows)._replace(ad=members.searchsorted(cells.ad[rows]))
        effects = _fit_cells(group_cells, len(members), fit_prior=fit_prior is None or bool(fit_prior))
        effective_impressions[members], effective_clicks[members] = effects.impressions, effects.clicks
        alpha[members], beta[members], probability[members], loss[members] = _compare_ads(effects)
        cheapest_probability[members] = _compare_costs(group_cells, cell_costs[rows], len(members))

        ranked = members[np.lexsort((loss[members], -probability[members]))]
        indices = range(len(order), len(order) + len(ranked))
        order.extend(ranked)
        decided = (
            len(ranked) > 1
            and probability[ranked[0]] >= DECISION_PROBABILITY
            and ad_impressions[ranked[0]] >= DECISION_MIN_IMPRESSIONS
        )
        cheapest = indices[np.nanargmax(cheapest_probability[ranked])] if ad_costs[ranked].any() else None
        groups.append(AdGroup(indices, bool(decided), effects.prior, effects.dispersion, cheapest))

    return AdRanking(
        ads=[ads[index] for index in order],
        groups=groups,
        impressions=ad_impressions[order],
        clicks=ad_clicks[order],
        effective_impressions=effective_impressions[order],
        effective_clicks=effective_clicks[order],
        alpha=alpha[order],
        beta=beta[order],
        chance_best=probability[order],
        loss=loss[order],
        cost=None if cost is None else ad_costs[order],
        chance_cheapest=None if cost is None else cheapest_probability[order],
    )


def _sum_rows(
    ad_count: int, ad_index: ArrayLike, stratum: ArrayLike | None, **columns: ArrayLike | None
) -> tuple[Cells, np.ndarray]:
    """Validate the arguments of `rank_ad_rows`, and return the counts and the costs by ad and stratum."""
    ad_index = np.asarray(ad_index)
    if ad_index.ndim != 1 or ad_index.dtype.kind not in "iu" or ((ad_index < 0) | (ad_index >= ad_count)).any():
        raise InputError(f"ad_index is {ad_index}; expected a sequence of integers from 0 to {ad_count - 1}")
    arrays = {}
    for name, column in (columns | {"stratum": stratum}).items():
        arrays[name] = array = np.zeros(len(ad_index)) if column is None else np.asarray(column)
        if array.shape != ad_index.shape:
            raise InputError(f"{name} has the shape {array.shape}; expected that of ad_index, {ad_index.shape}")
        if name in columns and (array.dtype.kind not in "biuf" or not (np.isfinite(array) & (array >= 0)).all()):
            raise InputError(f"{name} is {array}; expected finite numbers >= 0")

    stratum_index = np.unique(arrays["stratum"], return_inverse=True)[1]
    keys, cell_index = np.unique(stratum_index * ad_count + ad_index.astype(np.int64), return_inverse=True)
    impressions, actions, costs = (np.bincount(cell_index, arrays[name]) for name in columns)
    return Cells(keys % ad_count, keys // ad_count, impressions, actions), costs


def _split_indices(labels: np.ndarray) -> list[np.ndarray]:
    """Return the ascending indices of each of the `labels`, which are numbered from 0."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1])


def _fit_cells(cells: Cells, ad_count: int, fit_prior: bool) -> AdEffects:
    """Fit the model to `cells`, ignoring actions in excess of a cell's impressions, as late conversions may be."""
    cells = cells._replace(clicks=np.minimum(cells.clicks, cells.impressions))
    return fit_ad_effects(cells.select(cells.impressions > 0), ad_count, fit_prior)


def _compare_ads(effects: AdEffects) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return by ad the two parameters of its marginal beta posterior, its probability of being best, and its loss."""
    alpha = effects.prior.alpha + effects.clicks
    beta = effects.prior.beta + (effects.impressions - effects.clicks)
    if not effects.prior.fitted:
        # The uniform prior has a mean of 50%, so an ad with few impressions would lead without a click.
        # Cap the posterior mean of an ad with no click at the pooled click rate.
        pooled_odds = np.exp(compute_pooled_log_odds(effects.impressions, effects.clicks))
        beta = np.where(effects.clicks < 0.5, np.maximum(beta, 1 / pooled_odds), beta)
    if len(alpha) == 1:
        return alpha, beta, np.ones(1), np.zeros(1)
    variance_ratio = 1 + (effects.loadings**2).sum(axis=1) / (1 / alpha + 1 / beta)
    return alpha / variance_ratio, beta / variance_ratio, *compare_correlated_posteriors(alpha, beta, effects.loadings)


def _compare_costs(cells: Cells, costs: np.ndarray, ad_count: int) -> np.ndarray:
    """Return each ad's probability of having the most actions per unit of `costs`, or NaN if it cost nothing.

    The model is that of the rates, with cost as the exposure, so it adjusts for the strata's prices too.
    """
    probability = np.full(ad_count, np.nan)
    if costs.any():
        units = costs / costs.sum() * COST_UNITS_PER_ACTION * (cells.clicks.sum() + 1)
        paid_cells = cells._replace(impressions=units).select(costs > 0)
        paid_ads, ad_index = np.unique(paid_cells.ad, return_inverse=True)
        effects = _fit_cells(paid_cells._replace(ad=ad_index), len(paid_ads), fit_prior=True)
        probability[paid_ads] = _compare_ads(effects)[2]
    return probability
