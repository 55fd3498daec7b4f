import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bidders
from bidders import Bslb, Lin, Planner
from rtbcore import AuctionAgent, BatchAgent, EpisodeAgent, InputError
from rtbcore.competition import compete, simulated_market
from rtbcore.competition.entrants import assign_advertisers
from rtbcore.competition.rules import RESERVE, TICKS_PER_MONEY, clear_step, compute_slot_prices
from rtbcore.model.market_day import Advertiser


def make_small_market(days=1, auctions=2400, advertisers=6):
    """Return a simulated market reduced to every eighth advertiser, for speed."""
    rows = slice(0, 8 * advertisers, 8)
    market = simulated_market(days, auctions)
    return [replace(day, advertisers=day.advertisers[rows], pctr=day.pctr[rows]) for day in market]


class TargetAgent(EpisodeAgent):
    random = False

    def fit(self, task):
        self.lam = 1 / task.cpc_cap

    def act(self, state):
        return self.lam


class BatchTargetAgent(BatchAgent):
    def fit(self, task):
        self.lam = 1 / task.cpc_cap

    def bids(self, requests, state):
        return requests.pctr.astype(float) / self.lam


class CompiledTargetAgent(AuctionAgent):
    def fit(self, task):
        self.table = 1 / task.cpc_cap

    @staticmethod
    def bid(pctr, auctions_left, budget_left, table):
        return pctr / table


class TargetStrategy:
    def reset(self):
        pass

    def bidding(self, step, pvalues, *_):
        return self.cpa * pvalues


def get_column(standings, key):
    return [run[key] for run in standings.runs]


@pytest.mark.slow
@pytest.mark.parametrize("auction", ["second", "first"])
def test_compete_spend_and_value_match_single_clearing_of_whole_day(auction):
    market = make_small_market()
    day = market[1]
    targets = np.array([advertiser.max_cpc for advertiser in day.advertisers]) * TICKS_PER_MONEY
    budgets = np.array([advertiser.budget for advertiser in day.advertisers]) * TICKS_PER_MONEY
    cleared = clear_step(day.pctr * targets[:, None], budgets, auction == "first")
    spend = (budgets - cleared.budget_left) / TICKS_PER_MONEY
    value = [
        [1, 0.8, 0.48] @ (cleared.winner == advertiser_index) @ day.pctr[advertiser_index]
        for advertiser_index in range(6)
    ]

    for agent in (TargetAgent(), BatchTargetAgent(), CompiledTargetAgent()):
        standings = compete([agent], market, auction=auction)
        assert get_column(standings, "spend") == pytest.approx(spend, rel=1e-6)
        assert get_column(standings, "value") == pytest.approx(value, rel=1e-6)


def test_strategy_with_same_bids_as_agent_gets_same_score():
    """With budgets that don't bind, since AuctionNet stops asking a strategy just before its money ends."""
    market = [
        replace(day, advertisers=tuple(advertiser._replace(budget=1e4) for advertiser in day.advertisers))
        for day in make_small_market()
    ]
    agent_standings, strategy_standings = (compete([bidder], market) for bidder in (TargetAgent(), TargetStrategy))
    assert get_column(strategy_standings, "score") == pytest.approx(get_column(agent_standings, "score"), rel=1e-6)
    assert [standings.summary_rows()[0]["sees_lost_prices"] for standings in (agent_standings, strategy_standings)] == [
        False,
        True,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("auction", ["second", "first"])
def test_compete_with_all_bidders_respects_budgets_and_optima(auction):
    classes = [getattr(bidders, name) for name in bidders.__all__ if name != "Logged"]
    market = simulated_market(days=1, auctions=960)
    standings = compete([agent_class() for agent_class in classes], market, seeds=1, auction=auction)
    assert set(get_column(standings, "agent")) == {agent_class.name for agent_class in classes}
    assert "rlb" in standings.without_target and "planner" not in standings.without_target
    for run in standings.runs:
        assert 0 <= run["spend"] <= run["budget"]
        assert run["score"] <= run["optimum"] * (1 + 1e-9)
        penalty = min(1, (run["max_cpc"] * run["value"] / run["spend"]) ** 2) if run["spend"] else 1
        assert run["score"] == pytest.approx(run["value"] * penalty)


@pytest.mark.parametrize("first_price", [False, True])
@given(seed=st.integers(0, 2**32 - 1))
def test_slot_price_equals_price_paid_by_marginal_bid(first_price, seed):
    rng = np.random.default_rng(seed)
    bids = rng.integers(1, 10**5, (5, 300)) * 10.0 * (rng.random((5, 300)) < 0.6)
    budgets = np.full(5, 10**12)
    cleared = clear_step(bids, budgets, first_price)
    prices = compute_slot_prices(cleared.top_bidders, cleared.top_bids, 0, first_price)
    rivals = np.sort(bids[1:], axis=0)[::-1]
    assert (rivals[2] <= RESERVE).any()
    for slot in range(3):
        bids[0] = np.maximum(rivals[slot], RESERVE + 1 if first_price else 0)
        repeated = clear_step(bids, budgets, first_price)
        is_won = repeated.winner[slot] == 0
        assert np.array_equal(prices[slot, is_won], repeated.price[slot, is_won])
        assert is_won[rivals[slot] > RESERVE].all()
        assert first_price or np.isinf(prices[slot, ~is_won]).all()


def test_assign_advertisers_over_full_rotation_gives_each_agent_each_advertiser():
    advertisers = simulated_market(1, 48)[0].advertisers
    for first_seed in (0, 5):
        assignments = np.array([assign_advertisers(advertisers, 5, day=2, seed=first_seed + seed) for seed in range(5)])
        assert (np.sort(assignments, axis=0) == np.arange(5)[:, None]).all()
    assert not np.array_equal(assign_advertisers(advertisers, 5, 0, 0), assign_advertisers(advertisers, 5, 0, 5))
    assert not np.array_equal(assign_advertisers(advertisers, 5, 0, 0), assign_advertisers(advertisers, 5, 1, 0))
    assert set(Counter(zip(np.arange(48) // 8, assign_advertisers(advertisers, 4, 0, 0), strict=True)).values()) == {2}


def test_agent_is_fitted_on_warm_up_day_and_observes_only_own_outcomes():
    trained_on, observed, totals = [], [], []

    class Spy(BatchTargetAgent):
        def fit(self, task):
            super().fit(task)
            trained_on.append(task.log.pctr)

        def start_episode(self, state):
            totals.append(state.total_cost if state.t == 0 else 0)

        def observe(self, outcomes):
            observed.append(outcomes)

    market = make_small_market(days=2)
    compete([Spy()], market)
    assert np.array_equal(trained_on, market[0].pctr)
    assert not any(totals)  # no state carries over between days
    assert any(outcomes.won.any() for outcomes in observed)
    for outcomes in observed:
        assert not (outcomes.paid[~outcomes.won].any() or outcomes.clicks[~outcomes.won].any())
        assert (outcomes.paid <= outcomes.bids).all()
        assert not outcomes.requests.pctr.flags.writeable


def test_agent_spend_is_independent_of_future_pctrs():
    warm_up, day = make_small_market()
    changed_pctr = day.pctr.copy()
    changed_pctr[:, day.step_starts[30] :] *= 3
    one, other = (compete([Planner()], [warm_up, variant]) for variant in (day, replace(day, pctr=changed_pctr)))
    assert np.array_equal(one.day_results[0].spend[:, :30], other.day_results[0].spend[:, :30])
    assert not np.array_equal(one.day_results[0].spend, other.day_results[0].spend)


def test_learner_is_trained_once_for_all_advertisers_and_seeds():
    trainings = []

    class StubLearner(TargetAgent):
        trains = True

        def trained(self, campaign, protocol, seed, others=(), progress=None):
            trainings.append((seed, [(len(other.train), len(other.test)) for other in others]))
            return self

    compete([StubLearner()], make_small_market(days=2), seeds=2)
    assert trainings == [(0, [(6 * 2400, 0)])]


def test_strategy_receives_histories_in_auctionnet_format():
    calls = []

    class Strategy:
        def __init__(self, name="mine", cpa=2):
            self.first_cpa = cpa

        def reset(self):
            self.remaining_budget = self.budget

        def bidding(self, step, pvalues, sigmas, *histories):
            assert self.first_cpa == self.cpa and pvalues.shape == sigmas.shape
            calls.append((step, self.budget - self.remaining_budget, histories))
            return np.where(pvalues > 0.0005, self.cpa * pvalues, -1)

    compete([Strategy], make_small_market())
    step, spent, histories = calls[-1]
    assert [len(history) for history in histories] == [step] * 5
    pvalues, bids, auctions, impressions, min_winning_costs = map(np.concatenate, histories)
    assert (pvalues.shape[1], auctions.shape[1], impressions.shape[1]) == (2, 3, 2)
    won, slot, cost = auctions.T
    assert won.any() and np.array_equal(won, slot > 0) and bids.min() == 0
    assert (min_winning_costs <= cost)[won == 1].all() and (cost <= bids).all()
    assert spent == pytest.approx(cost @ np.array([0, 1, 0.8, 0.48])[slot.astype(int)], rel=1e-5)
    assert (impressions[:, 1] <= impressions[:, 0]).all() and (impressions[:, 0] <= won).all()
    assert impressions[slot == 1, 0].all()


def test_strategy_with_empty_steps_receives_history_entry_per_step_with_finite_mean():
    calls = []

    class Strategy(TargetStrategy):
        def bidding(self, step, pvalues, sigmas, *histories):
            calls.append((step, histories))
            return self.cpa * pvalues

    market = make_small_market(auctions=60)
    compete([Strategy], market)
    step, histories = calls[-1]
    auction_counts = np.diff(market[1].step_starts)[:step].tolist()
    assert [[len(entry) for entry in history] for history in histories] == [auction_counts] * 5
    pvalues, bids, auctions, impressions, min_winning_costs = (
        history[auction_counts.index(0)] for history in histories
    )
    columns = [pvalues[:, 1], bids, auctions[:, 2], impressions[:, 1], min_winning_costs]
    assert [np.mean(column) for column in columns] == [0] * 5
    assert np.append(bids, [1, 3]).view(type(bids)).mean() == 2


def test_strategy_instance_serves_each_day_once_with_reset_between_days():
    instances = []

    class Strategy(TargetStrategy):
        def __init__(self):
            self.budgets = []
            instances.append(self)

        def reset(self):
            self.budgets.append(self.remaining_budget)

    market = [
        replace(day, advertisers=tuple(advertiser._replace(budget=1.0 + day.number) for advertiser in day.advertisers))
        for day in make_small_market(days=3, auctions=200, advertisers=2)
    ]
    compete([Strategy, TargetAgent()], market, seeds=4)
    assert [instance.budgets for instance in instances] == [[2, 3, 4]] * 4  # two advertisers, two rotations


@pytest.mark.slow
def test_capped_agent_outscores_uncapped_agent():
    standings = compete([Planner(), Bslb()], simulated_market(days=2, auctions=20_000), uncapped=["bslb"])
    planner, bslb = standings.summary_rows()
    assert (planner["agent"], planner["has_target"], bslb["has_target"]) == ("planner", True, False)
    assert planner["share_of_optimum"] > 1.1 * bslb["share_of_optimum"]
    assert planner["interval"][0] < planner["share_of_optimum"] < planner["interval"][1]
    assert bslb["gap"] == pytest.approx(bslb["share_of_optimum"] - planner["share_of_optimum"])
    assert bslb["share_lost_to_target"] > planner["share_lost_to_target"]


def test_standings_exclude_advertiser_with_zero_optimum():
    market = make_small_market()
    first, *others = market[1].advertisers
    market[1] = replace(market[1], advertisers=(first._replace(budget=0.0), *others))
    standings = compete([Lin()], market)
    shares = get_column(standings, "share_of_optimum")
    assert shares[0] is None
    assert standings.summary_rows()[0]["share_of_optimum"] == pytest.approx(np.mean(shares[1:]))


def test_standings_with_excluded_advertiser_weight_runs_equally():
    market = make_small_market(advertisers=3)
    first, *others = market[1].advertisers
    market[1] = replace(market[1], advertisers=(first._replace(budget=0.0), *others))
    standings = compete({label: TargetAgent() for label in "abc"}, market, auction="first")
    means = standings.frame().groupby("agent")["share_of_optimum"].mean()
    for row in standings.summary_rows():
        assert row["share_of_optimum"] == pytest.approx(means[row["agent"]])
        assert row["share_of_optimum"] > 0
        assert all(-1 <= end <= 1 for end in row["gap_interval"] or [])


def test_stochastic_strategy_is_reproducible_by_seed():
    class StochasticStrategy(TargetStrategy):
        def bidding(self, step, pvalues, *_):
            return self.cpa * pvalues * np.random.uniform(0.5, 1.5) * random.uniform(0.5, 1.5)  # noqa: NPY002

    first, repeated = (
        get_column(compete([StochasticStrategy], make_small_market(), seeds=2), "spend") for _ in range(2)
    )
    assert first == repeated
    assert first[:6] != first[6:]


class BidsNan(TargetStrategy):
    def bidding(self, step, pvalues, *_):
        return pvalues * (np.nan if step == 3 else 1)


class Raises(TargetAgent):
    def act(self, state):
        return 1 / (2 - state.t)


@pytest.mark.parametrize(
    ("agents", "options", "message"),
    [
        ([], {}, "`agents` is empty"),
        ([Lin], {}, "neither an agent"),
        ([Lin(), Lin()], {}, "same name"),
        ({str(number): Lin() for number in range(7)}, {}, "7 agents, and only 6 advertisers"),
        ([Lin()], {"uncapped": ["pid"]}, "names pid.*rtb agents: lin"),
        ([Lin()], {"days": 2}, "from 1 to 1"),
        ([Lin()], {"seeds": 0}, "whole number"),
        ([Lin()], {"auction": "third"}, "first or second"),
        ([BidsNan], {}, "strategy BidsNan failed in step 3: bidding.. returned NaN at index 0"),
        ([Raises()], {}, "agent Raises failed in episode 3.*ZeroDivisionError"),
    ],
)
def test_compete_with_invalid_arguments_raises(agents, options, message):
    with pytest.raises(InputError, match=message):
        compete(agents, make_small_market(), **options)


def test_compete_with_invalid_market_raises():
    warm_up, day = make_small_market()
    with pytest.raises(InputError, match="at least two periods"):
        compete([Lin()], [warm_up])
    day_with_new_advertiser = replace(day, advertisers=(*day.advertisers[:-1], Advertiser(99, 0, 10.0, 80.0)))
    with pytest.raises(InputError, match="advertiser 99 has no rows on the warm-up day"):
        compete([Lin()], [warm_up, day_with_new_advertiser])
    warm_up.pctr[1] = 0
    with pytest.raises(InputError, match="advertiser 8, period 0: agent mcpc failed while being fitted"):
        compete([bidders.Mcpc()], [warm_up, day])
