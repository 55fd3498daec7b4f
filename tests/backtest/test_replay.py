import math

import numpy as np
import pytest

from bidders import Lin, Mcpc, Ortb1, Ortb2
from rtbcore import PROTOCOLS, Campaign, EpisodeAgent, Formula, InputError, Log, Summary, replay
from rtbcore.data import load_campaign
from tests import reference


class CyclicLambdaAgent(EpisodeAgent):
    def fit(self, task):
        self.states = []

    def act(self, state):
        self.states.append(state)
        return 1e-4 * (1 + state.t % 3)


@pytest.mark.parametrize(
    ("agent", "row"), [(Mcpc(), (14_752, 48, 307_751)), (Lin(b0=10), (32_208, 71, 203_610))], ids=["mcpc", "lin"]
)
def test_replay_on_real_data_matches_published_results(real_data, agent, row):
    campaign = load_campaign(train=real_data / "rlb/2997/info.json", test=real_data / "rlb/2997/test.theta.txt")
    result = replay(campaign, agent, "1/32", "rlb")
    assert (result["impressions"], result["clicks"], result["cost"], result.flight_budget) == (*row, 1969)


@pytest.mark.parametrize("name", ["whole", "paper", "rlb", "zhang"])
@pytest.mark.parametrize("rows", [37, 2345])
def test_replay_matches_reference_loop(name, rows):
    campaign, protocol = reference.make_random_campaign(1, rows), PROTOCOLS[name]
    train, test, flight_rows = campaign.train, campaign.test, 1000 if name == "rlb" else rows
    budget = {"rlb": 1000 * train.cost // rows, "zhang": test.cost}.get(name, train.cost) // 8
    totals, optimal_value = np.zeros(4), 0
    for first in range(0, rows, flight_rows):
        budget_left, flight, episodes = budget, test[first : first + flight_rows], 10 if name == "rlb" else 100
        for t in range(episodes):
            log = flight[t * flight_rows // episodes : (t + 1) * flight_rows // episodes]
            won = reference.simulate_episode(
                log.pctr, log.price, log.click, 1e-4 * (1 + t % 3), budget_left, rules=protocol.rules
            )
            totals, budget_left = totals + won, budget_left - won[2]
        optimal_value += reference.compute_optimum(flight, budget)
    actual = replay(campaign, CyclicLambdaAgent(), "1/8", name).to_dict()
    assert [actual[key] for key in ("impressions", "clicks", "cost", "value")] == pytest.approx(totals, rel=1e-6)
    assert (actual["auctions"], actual["budget"]) == (rows, budget * math.ceil(rows / flight_rows))
    assert actual["optimum"] == pytest.approx(optimal_value)
    assert (actual["spend"], actual["cpm"]) == (actual["cost"] / 1000, actual["cost"] / actual["impressions"])


def test_state_paper_returns_paper_features():
    log = Log.of([0.01, 0.002, 0.0001, 0.0001] * 100, [30, 10, 50, 50] * 100, [1, 0, 1, 0] * 100)
    states = replay(Campaign("x", log, log), CyclicLambdaAgent(), money=1).agent.states
    assert states[0].paper() == (0, 1000, 100, 0, 0, 0, 0)
    assert states[1].paper() == pytest.approx((1, 960, 99, 0.04, 20, 0.5, 0.012))
    assert states[1].clicks == 1


def test_budget_share_is_parsed_as_exact_decimal():
    log = Log.of([0.1] * 10, [10] * 10, [0] * 10)
    assert [replay(Campaign("x", log, log), CyclicLambdaAgent(), s)["budget"] for s in (0.29, "0.29", "29 / 100")] == [
        29
    ] * 3


@pytest.mark.parametrize("share", [0, -1, "0/3", "1/0", "-1/-2", "nan", "inf", "1e999999999", "a", "", "1/2/3"])
def test_budget_share_not_positive_raises(share):
    with pytest.raises(InputError, match="positive number"):
        replay(reference.make_random_campaign(rows=100), Lin(), share)


@pytest.mark.parametrize(("agent", "formula"), [(Lin(), "linear"), (Ortb1(), "ortb1"), (Ortb2(), "ortb2")])
def test_static_agents_fit_best_training_lambda(agent, formula):
    log = reference.make_random_campaign(rows=5000).train
    result = replay(Campaign("x", log, log), agent, "1/8")
    formula = Formula.named(formula, result["params"].get("c"))
    columns = log.pctr, log.price, log.click
    grid_values = [
        reference.simulate_episode(*columns, lam, result["budget"], formula)[3] for lam in np.geomspace(2e-5, 1e-3, 60)
    ]
    assert result["value"] >= 0.995 * max(grid_values)
    assert set(agent.params().values()) == {None}  # the fit was of a copy


def test_ortb2_fit_recovers_win_curve_constant():
    shares = np.random.default_rng(0).random(200_000)
    prices = np.minimum(np.ceil(20 * np.sqrt(shares / (1 - shares))), 300).astype(int)
    log = Log.of(np.full(len(prices), 0.01), prices, np.zeros(len(prices)))
    assert replay(Campaign("x", log, log), Ortb2())["params"]["c"] == pytest.approx(20, rel=0.02)


def test_replay_parameters_and_metrics_are_independent_of_tick_scale():
    whole = reference.make_random_campaign(rows=3000)
    parts = (Log(log.pctr, log.price.astype(np.int32) * 100, log.click, scale=100) for log in (whole.train, whole.test))
    cents = Campaign("random", *parts)
    for agent in (Lin(b0=20.3), Mcpc(), Ortb1(c=40, lam=1e-4)):
        a, b = (replay(campaign, agent, protocol="rlb", money=2).to_dict() for campaign in (whole, cents))
        assert a.pop("params") == pytest.approx(b.pop("params"))
        assert (a.pop("tick"), b.pop("tick")) == (1, 0.01)
        assert a | {"source": "real"} == pytest.approx(b)


def test_metrics_with_zero_denominator_are_none():
    log = Log.of([0.0] * 5, [9] * 5, [0] * 5)
    actual = replay(Campaign("x", log, log), Lin()).to_dict()
    assert [actual[key] for key in ("ecpc", "ecpi", "ctr", "cpm", "share_of_optimum")] == [None] * 5


def test_fit_without_required_training_data_raises():
    test = reference.make_random_campaign(rows=100).test
    with pytest.raises(InputError, match="lin.*summary has none"):
        replay(Campaign("x", Summary(10, 1, 500), test), Lin())
    with pytest.raises(InputError, match="mcpc.*no click"):
        replay(Campaign("x", Summary(10, 0, 500), test), Mcpc())
    with pytest.raises(InputError, match="no training log"):
        replay(Campaign("x", None, test), Lin())
