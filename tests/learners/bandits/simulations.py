"""Seeded simulations of ad reports and of daily Thompson sampling, with day effects."""

import numpy as np

from learners.bandits import AdAgent, rules


def simulate_report(rng, rates, daily_impressions, day_count=14, day_effect=0.5, shifting=True, noise=0.0):
    """Return impressions and clicks by day and ad. `noise` is the standard deviation of each row's log rate."""
    shares = np.ones((day_count, len(rates)))
    if shifting:
        shares[:, 0] = np.linspace(0.1, 0.9, day_count)
        shares[:, 1:] = 1 - shares[:, :1]
    impressions = (daily_impressions * shares / shares.sum(axis=1, keepdims=True)).astype(int)
    factors = rng.uniform(1 - day_effect, 1 + day_effect, (day_count, 1)) * rng.lognormal(0, noise, shares.shape)
    return impressions, rng.binomial(impressions, factors * rates)


def convert_to_rows(impressions, clicks):
    """Return the arguments of `rank_ad_rows` for matrices of strata by ads."""
    stratum, ad_index = np.indices(np.shape(impressions)).reshape(2, -1)
    return range(np.shape(impressions)[1]), ad_index, stratum, np.ravel(impressions), np.ravel(clicks)


def simulate_lost_clicks(adjusts_totals, rates, daily_impressions, day_effect, run_count, draw_count=200):
    """Return the mean regret over 60 days, where `draw_count` Thompson draws split each day's impressions."""
    regret = 0
    for run in range(run_count):
        rng = np.random.default_rng(run)
        agent = AdAgent("thompson", len(rates))
        agent.adjusts_totals = adjusts_totals
        for day_rates in np.outer(rng.uniform(1 - day_effect, 1 + day_effect, 60), rates):
            clicks, trials = agent.counts[[rules.CLICKS, rules.TRIALS]]
            winners = rng.beta(1 + clicks, 1 + trials - clicks, (draw_count, len(rates))).argmax(axis=1)
            impressions = np.bincount(winners, minlength=len(rates)) * daily_impressions // draw_count
            agent.update_totals(dict(enumerate(zip(impressions, rng.binomial(impressions, day_rates), strict=True))))
            regret += impressions @ (day_rates.max() - day_rates)
    return regret / run_count
