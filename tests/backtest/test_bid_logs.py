from dataclasses import replace

import numpy as np
import pytest

from bidders import Bslb, Lin, Logged, Mcpc, Pid, Planner, Rlb
from learners import Dqn
from rtbcore import Budget, Campaign, EpisodeAgent, InputError, Live, Log, as_bid_log, make_protocol, replay, sweep
from rtbcore.studies import compare
from tests import reference
from tests.prices.markets import make_noisy_bids, make_slot_campaign

AUCTIONS = ["second", "first"]


@pytest.fixture(scope="module")
def full_campaign():
    return make_slot_campaign(rows=12_000)


def make_bid_campaign(full_campaign, auction):
    return Campaign(
        "bids", *(as_bid_log(log, make_noisy_bids(log), auction) for log in (full_campaign.train, full_campaign.test))
    )


@pytest.mark.parametrize("auction", AUCTIONS)
def test_logged_agent_reproduces_log_totals(full_campaign, auction):
    bids = make_noisy_bids(full_campaign.test)
    won = bids >= full_campaign.test.price
    cost = (bids if auction == "first" else full_campaign.test.price)[won].sum()
    result = replay(make_bid_campaign(full_campaign, auction), Logged())
    assert (result["impressions"], result["clicks"], result["cost"]) == (
        won.sum(),
        full_campaign.test.click[won].sum(),
        cost,
    )
    assert (result["auction"], result["budget"], result["unconfirmed"]) == (auction, cost, 0)
    assert result["value_range"] == pytest.approx([result["value"]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize("share", ["1/2", "1", "2"])
@pytest.mark.parametrize(("auction", "tolerance"), [("second", 0.02), ("first", 0.06)])
def test_replay_on_bid_log_approximates_and_bounds_ground_truth(full_campaign, auction, tolerance, share):
    estimate = replay(make_bid_campaign(full_campaign, auction), Planner(), share, saving=False)
    ground_truth = replay(
        full_campaign, Planner(), Budget.money(estimate["budget"] / 1000), make_protocol(auction=auction)
    )
    assert estimate["value"] == pytest.approx(ground_truth["value"], rel=tolerance)
    low, high = estimate["value_range"]
    assert low <= ground_truth["value"] <= high and low <= estimate["value"] <= high
    assert (ground_truth["value_range"], ground_truth["unconfirmed"]) == (None, None)


@pytest.mark.parametrize("auction", AUCTIONS)
def test_unconfirmed_share_and_labeled_clicks_match_trace(full_campaign, auction):
    bid_campaign = make_bid_campaign(full_campaign, auction)
    result = replay(bid_campaign, Planner(), 2, trace=True)
    wins = (
        result.trace.to_frame()
        .assign(logged_won=bid_campaign.test.won, logged_bid=bid_campaign.test.bid)
        .query("won == 1")
    )
    confirmed = (wins.price_known == 1) | ((wins.logged_won == 1) & (wins.bid >= wins.logged_bid))
    assert 0 < result["unconfirmed"] == pytest.approx(wins.value[~confirmed].sum() / wins.value.sum())
    known = wins[wins.logged_won == 1]
    assert result["clicks"] == known.click.sum() == wins.click.sum()
    assert result["ctr"] == pytest.approx(known.click.mean())
    assert result["ecpc"] == pytest.approx(known.cost.sum() / 1000 / known.click.sum())


class PriceRecorder(EpisodeAgent):
    def fit(self, task):
        self.prices = task.log.price.copy()

    def act(self, state):
        return 1e-4


def test_fit_on_bid_log_is_independent_of_test_split(full_campaign):
    bid_campaign = make_bid_campaign(full_campaign, "first")
    other = replace(bid_campaign, test=as_bid_log(full_campaign.test, 300, "first"))
    assert (replay(bid_campaign, PriceRecorder()).agent.prices == replay(other, PriceRecorder()).agent.prices).all()


def test_click_based_agents_on_bid_log_correct_for_lost_auctions(full_campaign):
    bid_campaign = make_bid_campaign(full_campaign, "second")
    assert replay(bid_campaign, Mcpc()).agent.cpc == pytest.approx(replay(full_campaign, Mcpc()).agent.cpc, rel=0.25)
    assert replay(bid_campaign, Rlb())["share_of_optimum"] > 0.9
    assert replay(bid_campaign, Lin())["calibration"] == pytest.approx(1, abs=0.25)


def test_budget_share_on_bid_log_divides_logged_spend_among_flights(full_campaign):
    bid_campaign = make_bid_campaign(full_campaign, "second")
    spent = bid_campaign.test.logged_cost
    flight_costs = [bid_campaign.test[start : start + 1000].logged_cost for start in range(0, 12_000, 1000)]
    first_episodes = replay(bid_campaign, Lin(), "1/2", "rlb").episodes[:, 0]
    assert first_episodes["budget_left"] + first_episodes["cost"] == pytest.approx(np.divide(flight_costs, 2), abs=2)
    assert replay(bid_campaign, Lin(), 20)["budget"] == 20 * spent
    assert replay(bid_campaign, Lin(), protocol=make_protocol(auction="first"))["auction"] == "first"
    assert (
        replay(make_bid_campaign(full_campaign, "first"), Lin(), protocol=make_protocol(auction="second"))["auction"]
        == "second"
    )
    with pytest.raises(InputError, match="spent nothing"):
        replay(replace(bid_campaign, test=as_bid_log(full_campaign.test, 0)), Lin())


@pytest.mark.slow
@pytest.mark.parametrize("auction", AUCTIONS)
def test_sweep_and_study_on_bid_log_match_replay(full_campaign, auction):
    bid_campaign, agents = make_bid_campaign(full_campaign, auction), [Planner(), Logged(), Dqn(updates=3)]
    runs = compare(bid_campaign, agents, seeds=1, jobs=1).to_dict("records")
    for run, agent in zip(runs, agents, strict=True):
        result = replay(bid_campaign, agent, saving=False)
        assert (run["budget_label"], run["value"], run["value_range"]) == ("1", result["value"], result["value_range"])
    (row,) = sweep(bid_campaign, [1e-4]).to_dict("records")
    assert (row["auction"], row["cost"]) == (auction, replay(bid_campaign, PriceRecorder())["cost"])


def test_logged_agent_without_bids_raises(full_campaign):
    with pytest.raises(InputError, match="needs a log with its bids"):
        replay(full_campaign, Logged())


PACERS = [Planner(), Bslb(), Pid(kp=0.1, ki=0.4), Dqn(updates=20)]


@pytest.mark.slow
@pytest.mark.parametrize("agent", PACERS, ids=lambda agent: agent.name)
@pytest.mark.parametrize(("auction", "factor"), [("second", 2), ("first", 1)])
def test_pacers_with_large_budget_bid_up_to_ceiling(agent, auction, factor):
    campaign = reference.make_random_campaign(rows=4000)
    result = replay(campaign, agent, 8, make_protocol(auction=auction), trace=True)
    assert result.trace.to_frame()["bid"].max() == factor * campaign.train.price.max()
    assert result["share_of_budget"] < 0.9


def test_ceiling_on_bid_log_follows_known_prices_and_winning_bids(full_campaign):
    bid_campaign = Campaign("bids", *(as_bid_log(log, 30) for log in (full_campaign.train, full_campaign.test)))
    assert replay(bid_campaign, Planner(), 50, trace=True).trace.to_frame()["bid"].max() == 60


@pytest.mark.parametrize("agent", [Planner(), Lin(b0=500), Rlb()], ids=lambda agent: agent.name)
def test_max_bid_limits_agents_and_optimum(agent):
    campaign = reference.make_random_campaign(rows=4000)
    cents = Campaign("cents", *(replace(log, scale=100) for log in (campaign.train, campaign.test)))
    protocol = make_protocol(max_bid="0.29")
    result = replay(cents, replace(agent), 1, protocol, trace=True)
    assert result.trace.to_frame()["bid"].max() == result["max_bid"] == 0.29
    assert result["optimum"] == pytest.approx(campaign.test.pctr[campaign.test.price <= 29].sum())
    assert Live(agent, cents.train, 10**6, 100, protocol).bid(0.9) == 29


def test_max_bid_overrides_default_ceiling():
    train = Log.of(np.full(500, 0.01), np.arange(500) % 20, np.zeros(500, int))
    shifted_campaign = Campaign("shifted", train, replace(train, price=train.price + 50))
    assert replay(shifted_campaign, Planner(), 8)["impressions"] == 0
    assert replay(shifted_campaign, Planner(), 8, make_protocol(max_bid=100))["impressions"] > 400
