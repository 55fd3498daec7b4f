import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidders import Bslb, Planner
from cli.agent_factory import AGENTS
from rtbcore import ORTB1, Budget, Campaign, Formula, InputError, Log, Rules, Task, make_protocol, optimum, replay
from rtbcore.agents.state import Episode, Flight, State
from rtbcore.hindsight.spend_curve import spend_curve
from rtbcore.pacing.cost_table import GRID_STEP, build_cost_table, predict_curves
from rtbcore.pacing.forecast import SpendForecast
from rtbcore.pacing.time_of_day import BAND_COUNT, BAND_LENGTH, _compute_band_overlaps, estimate_band_factors
from tests import reference
from tests.rough import PERTURBATIONS

LOG = reference.make_random_campaign().train


@pytest.mark.parametrize("rules", [Rules(), Rules(cap=60), Rules(first_price=True, ties_win=False)])
@pytest.mark.parametrize("formula", [Formula(), Formula(ORTB1, 40.0)])
def test_predict_curves_match_reference_auctions_at_every_training_price(formula, rules):
    rng = np.random.default_rng(0)
    train, pctr = (
        reference.make_random_log(rng, 400),
        reference.make_random_log(rng, 120).pctr,
    )  # too short for pCTR classes
    table = build_cost_table(train, formula, rules, spend_curve(train, formula, rules))
    curves = predict_curves(table, pctr) / len(pctr)
    middle = round((table.max_log_lam - math.log(1e-4)) / GRID_STEP)
    for point in (middle - 2, middle + 1, middle + 10):
        lam = math.exp(table.max_log_lam - point * GRID_STEP)
        bids = [reference.compute_bid(float(theta), lam, formula) for theta in pctr]
        prices = train.price.tolist()
        paid = np.array(
            [[reference.settle_auction(bid, price, 10**9, rules) for price in prices] for bid in bids], float
        )
        valuation_won = (~np.isnan(paid) * pctr[:, None]).mean() / lam
        expected = np.nan_to_num(paid).mean(), np.nan_to_num(paid**2).mean(), valuation_won
        assert curves[:, point] == pytest.approx(expected, rel=0.04)


def create_forecast():
    """Return a forecast for `LOG`, and the λ that spends its budget."""
    task = Task(LOG, make_protocol(), len(LOG), LOG.cost // 8)
    return SpendForecast(task, Formula()), task.curve().lam_for(task.rate)


def create_state(pctr, lam, cost=0, budget_left=10**9):
    """Return the state after an episode with the requests `pctr`."""
    episode = Episode(lam, len(pctr), None, None)
    return State(Flight(10**6, 1000, 10**9), 1, budget_left, 10**6, None, lam, pctr, 0, 0, cost, 0.0, 0, 0.0, episode)


def predict_costs(pctr_factors, price_factor=1, budget_left=10**9):
    """Return the predicted and the actual cost per auction after each episode, with `LOG` scaled by the factors."""
    forecast, lam = create_forecast()
    price = price_factor * LOG.price.astype(float)
    costs = []
    for pctr_factor in pctr_factors:
        pctr = LOG.pctr * np.float32(pctr_factor)
        cost = int(price[pctr / lam >= price].sum())
        curves = forecast.predict(create_state(pctr, lam, cost, budget_left))
        costs.append((curves.interpolate(curves.cost, lam), cost / len(LOG)))
    return np.array(costs).T


def test_forecast_with_alternating_traffic_predicts_the_mean():
    predicted, actual = predict_costs(np.tile([1.3] * 4 + [0.7] * 4, 15))
    assert predicted[60:] == pytest.approx(actual.mean(), rel=0.15)


def test_forecast_after_change_point_follows_within_three_episodes():
    predicted, actual = predict_costs(np.repeat([1, 2], 60))
    assert predicted[30:60] == pytest.approx(actual[0], rel=0.03)
    assert predicted[62:] == pytest.approx(actual[-1], rel=0.06)


@pytest.mark.parametrize("price_factor", [0.6, 1.5])
def test_forecast_with_shifted_prices_converges_to_actual_cost(price_factor):
    predicted, actual = predict_costs(np.ones(20), price_factor)
    assert predicted[-1] == pytest.approx(actual[-1], rel=0.02)


def test_forecast_with_exhausted_budget_ignores_censored_cost():
    assert predict_costs(np.ones(5), 3, budget_left=0)[0] == pytest.approx(predict_costs(np.ones(5), budget_left=0)[0])


def test_band_factors_shrink_to_one_when_days_disagree():
    rng, exposures = np.random.default_rng(0), np.full((5, 12), 100.0)
    seasonality = np.repeat([1.5, 0.5], 6)
    assert estimate_band_factors(rng.poisson(exposures * seasonality), exposures) == pytest.approx(
        seasonality, abs=0.12
    )
    assert estimate_band_factors(exposures * rng.lognormal(0, 0.5, exposures.shape), exposures) == pytest.approx(
        1, abs=0.12
    )


@given(start=st.integers(-5000, 5000), length=st.integers(0, 5000))
def test_band_overlaps_match_counted_minutes(start, length):
    bands = np.arange(start, start + length) * 60_000 // BAND_LENGTH % BAND_COUNT
    expected = 60_000 * np.bincount(bands, minlength=BAND_COUNT)
    assert _compute_band_overlaps(start * 60_000, (start + length) * 60_000).tolist() == expected.tolist()


def generate_suite():
    """Return small, simulated and perturbed runs, which detect a regression without the real data."""
    campaigns = [
        reference.make_random_campaign(seed, rows=30_000, price_factor=factor)
        for seed, factor in enumerate((1, 0.6, 1.5))
    ]
    campaigns += [perturb(campaigns[0]) for perturb in PERTURBATIONS.values()]
    return [(campaign, share) for campaign in campaigns for share in ("1/32", "1/4")]


def test_planner_on_generated_suite_keeps_its_score():
    score = np.mean([replay(campaign, Planner(), share)["share_of_optimum"] for campaign, share in generate_suite()])
    assert score > 0.991  # half a point below its score


def test_planner_on_sparse_traffic_matches_bslb():
    scores = {Planner: [], Bslb: []}
    for seed in range(6):
        log = reference.make_random_log(np.random.default_rng(seed), 3840)
        log = replace(log, time=1_700_006_400_000 + 180_000 * np.arange(len(log)))
        for agent_class, agent_scores in scores.items():
            agent_scores.append(
                replay(Campaign("thin", log[:1920], log[1920:]), agent_class(), "1/32", "daily")["share_of_optimum"]
            )
    assert np.mean(scores[Planner]) > np.mean(scores[Bslb]) - 0.01


def make_capped_protocol(campaign, share, **market):
    best = optimum(campaign.test, Budget.of(share).compute_ticks(campaign, make_protocol()))
    return make_protocol(max_cpc=0.6 * best.cost / best.value / 1000, **market)


@pytest.mark.slow
@pytest.mark.parametrize("name", AGENTS)
def test_built_in_agent_under_cap_keeps_or_rejects_it(name):
    agent_class, campaign = (
        AGENTS[name],
        PERTURBATIONS["level"](reference.make_random_campaign(rows=10_000, price_factor=0.7)),
    )
    agent = agent_class(updates=3) if agent_class.trains else agent_class()
    if name in ("const", "rand", "rlb", "ss-mdp", "cmdp", "logged"):
        with pytest.raises(InputError, match=f"agent {name} .* cannot keep `max_cpc=`"):
            replay(campaign, agent, "1/4", make_capped_protocol(campaign, "1/4"))
        return
    for market in ({}, {"delay": 3}, {"auction": "first"}):
        result = replay(campaign, agent, "1/4", make_capped_protocol(campaign, "1/4", **market))
        assert result["cpc_overrun"] <= 0.02 and result["impressions"] > 0


@pytest.mark.parametrize("options", [{"lookalike": "zscore"}, {"lookalike": "bid"}, {"cold_start": "segment"}])
def test_cap_guard_with_request_weights_keeps_cap(options):
    campaign = reference.make_timed_campaign()
    assert replay(campaign, Bslb(**options), "1/4", make_capped_protocol(campaign, "1/4"))["cpc_overrun"] <= 0.02


def test_planner_with_constant_pctr_and_price_is_near_optimal():
    log = Log.of(np.full(5000, 0.01), np.full(5000, 30), np.zeros(5000, int))
    assert replay(Campaign("flat", log, log), Planner(), "1/4")["share_of_optimum"] > 0.95
