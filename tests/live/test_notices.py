"""`Live` in a real host: bids by id, late notices, threads and a changing budget."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bidders import Lin, Planner, Rlb
from rtbcore import BatchAgent, InputError, Live, make_protocol, replay
from rtbcore.utils.time_zones import DAY, HOUR, SECOND
from tests import EXAMPLES, reference
from tests.live.test_embedding import make_campaign

MIDNIGHT = int(np.datetime64("2024-05-06", "ms").astype(int))
NOON = MIDNIGHT + 12 * HOUR
MINUTE = 60 * SECOND


class ConstantBidder(BatchAgent):
    """Bids 100, and counts what it is shown."""

    def fit(self, task):
        self.shown = []

    def bids(self, requests, state):
        return np.full(len(requests), 100)

    def observe(self, outcomes):
        self.shown += outcomes.paid.tolist()


def make_live(budget=1000, protocol="daily", **options):
    return Live(ConstantBidder(), None, budget, protocol=protocol, **options)


@pytest.fixture
def short_switch_interval():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_ledger_on_four_threads_equals_host_totals(seed, short_switch_interval):
    campaign = reference.make_random_campaign(seed, rows=2000)
    test = campaign.test
    notices_are_timely = seed % 2 == 0
    agent = (Lin(b0=500), Planner(), ConstantBidder())[seed % 3]
    protocol = make_protocol(auction="first" if seed % 4 == 3 else "second")
    budget = test.cost // 10
    # The requests span 20 seconds, so a timeout of one makes many notices late.
    live = Live(agent, campaign.train, budget, len(test), protocol, timeout=60 if notices_are_timely else 1)
    mailbox = []
    costs = {}

    def deliver(rng):
        try:
            call, arguments, row = mailbox.pop(int(rng.random() * len(mailbox)))
        except IndexError:  # another thread took the last
            return
        call(*arguments, id=row)
        assert not notices_are_timely or live.totals.cost <= budget

    def work(thread):
        rng = np.random.default_rng([seed, thread])
        for row in range(thread, len(test), 4):
            offer = live.bid(test.pctr[row], NOON + 10 * row, id=row)
            if offer >= test.price[row]:
                costs[row] = int(offer if protocol.rules.first_price else test.price[row])
                mailbox.extend([(live.observe, (True, costs[row]), row)] * rng.integers(1, 3))
                mailbox.extend([(live.click, (), row)] * 2 * (row % 7 == 0))
            else:
                mailbox.extend([(live.observe, (False,), row)] * rng.integers(3))
            while len(mailbox) > 100:
                deliver(rng)
        while mailbox:
            deliver(rng)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    spend = sum(costs.values())
    clicks = sum(row % 7 == 0 for row in costs)
    value = test.pctr[list(costs)].sum(dtype=float)
    assert live.totals == (len(costs), clicks, spend, pytest.approx(value), max(budget - spend, 0))
    assert spend > 0 and live.notices.repeated > 0 and live.notices.unknown == 0
    assert spend <= budget if notices_are_timely else live.notices.timed_out > 0


@pytest.mark.parametrize("seed", range(8))
def test_ids_with_prompt_notices_equal_a_replay(seed):
    protocol = make_protocol(reference.make_random_protocol(seed), max_cpc=None, delay=0)
    campaign = make_campaign(protocol, seed, 600)
    agent = (Planner(), Planner(lookalike="zscore"), Planner(cold_start="segment"), Rlb())[seed % 4]
    result = replay(campaign, agent, "1/10", protocol)
    test = campaign.test
    told = {"span": protocol.span(test)} if protocol.daily else {"end": int(test.time[-1])}
    live = Live(agent, campaign.train, result.flight_budget, len(test), protocol, **told)
    for row, price in enumerate(reference.compute_effective_prices(test, protocol)):
        known = {"lookalike": test.lookalike[row], "floor": test.floor[row]}
        features = {"segment": test.features["segment"][row]}
        offer = live.bid(test.pctr[row], test.time[row], id=f"r{row}", features=features, **known)
        won = offer >= price if protocol.rules.ties_win else offer > price
        live.observe(won, None if protocol.rules.first_price else price, id=f"r{row}")
        if won and test.click[row]:
            live.click(f"r{row}")
    assert live.totals[:3] == (result["impressions"], result["clicks"], result["cost"])


def test_bid_reserves_budget_until_timeout_and_late_win_is_booked():
    live = make_live(250)
    assert [live.bid(0.1, NOON, id=name) for name in "abcd"] == [100, 100, 50, 0]
    live.observe(True, 30, id="b")
    assert (live.held, live.bid(0.1, NOON + MINUTE, id="e")) == (150, 70)
    assert live.bid(0.1, NOON + MINUTE + 1, id="f") == 100
    live.observe(True, 80, id="a")
    assert (live.totals.cost, live.notices.timed_out, live.notices.late_wins) == (110, 3, 1)
    for minute in (4, 8, 12, 16):  # The last is in the next episode.
        live.bid(0.1, NOON + minute * MINUTE, id=minute)
    assert live.agent.shown[:5] == [30, 0, 0, 0, 80]


def test_ids_expire_after_their_lifetime():
    live = make_live(remember_wins=3600)
    live.bid([0.1] * 3, [NOON] * 3, id=["won", "also won", "lost"])
    live.observe([True, True], 10, id=["won", "also won"])
    for minute in range(1, 63):
        live.observe(live.bid(0.1, NOON + minute * MINUTE) < 0)
        if minute == 59:
            live.click("won")
            assert live.bid(0.1, NOON + minute * MINUTE, id="lost") == 100
    live.click("also won")
    assert (live.totals.clicks, live.notices.unknown) == (1, 1)


def test_win_with_unknown_id_is_booked_once_with_its_click():
    live = make_live()
    live.observe(True, 30, id="from another process")
    live.observe([True, False], 30, id=["from another process", "lost elsewhere"])
    live.click("from another process")
    assert live.bid(0.1, NOON, id="own") == 100
    assert live.totals == (1, 1, 30, 0, 970)
    assert (live.notices.unknown, live.notices.repeated) == (2, 1)


def test_expired_first_price_win_without_cost_is_booked_at_its_bid():
    live = make_live(protocol=make_protocol("daily", auction="first"), remember_losses=0)
    for minute in range(4):
        live.bid(0.25, NOON + minute * MINUTE, id=minute)
    live.observe(True, id=0)
    assert (live.totals[:4], live.notices.unknown) == ((1, 0, 100, 0.25), 1)


@pytest.mark.parametrize("id", [None, "a"])
@pytest.mark.parametrize("wrap", [float, np.atleast_1d])
def test_cost_above_bid_is_booked(id, wrap):
    live = make_live()
    live.bid(wrap(0.1), NOON, id=id)
    live.observe(True, 110, id=id)
    assert live.totals.cost == 110


@pytest.mark.parametrize("agent", [ConstantBidder(), Lin(b0=50), Planner()])
@pytest.mark.parametrize("auction", ["first", "second"])
def test_no_bid_below_floor(agent, auction):
    live = Live(agent, reference.make_random_campaign(rows=500).train, 10**5, 1000, make_protocol(auction=auction))
    assert np.isnan(live.bid(0.1, floor=50_000, id=0)) and live.held == 0
    offers = live.bid([0.1, 0.1], floor=[50_000, 1], id=[1, 2])
    assert np.isnan(offers[0]) and live.held == int(offers[1]) >= 1


@pytest.mark.parametrize("options", [{}, {"auctions": 100}, {"protocol": "daily"}])
def test_no_bid_after_end(options):
    live = Live(ConstantBidder(), None, 1000, end=NOON, **options)
    np.testing.assert_array_equal(live.bid([0.1, 0.1], [NOON - 1, NOON + 1], id=[0, 1]), [100, np.nan])
    assert np.isnan(live.bid(0.1, NOON + 2, id=2))
    assert np.isnan(live.bid(0.1, NOON - 5))  # The clock is already past the end.
    live.observe(False)
    live.observe(True, 40, id=0)
    assert (live.totals.cost, live.held) == (40, 0)


def test_status_reports_spend_and_counters():
    live = Live(Lin(b0=50), reference.make_random_campaign(rows=500).train, 1000, protocol="whole", auctions=100)
    assert live.get_status()["lam"] is None
    offer = live.bid(0.01, NOON, id="a")
    live.observe([True, True], 7, id=["a", "a"])
    spend = {"budget": 1000, "cost": 7, "expected_cost": 7, "held": 0}
    counters = {"timed_out": 0, "late_wins": 0, "repeated": 1, "unknown": 0}
    assert live.get_status() == {"lam": pytest.approx(0.01 / offer)} | spend | counters


def test_bid_without_timestamps_uses_wall_clock():
    live = make_live(100, "whole", auctions=1000, timeout=0.01)
    assert live.bid(0.1, id=1) == 100
    time.sleep(0.03)
    assert live.bid(0.1, id=2) == 100


@pytest.mark.parametrize(("carry_over", "left"), [(False, 1000), (True, 1960)])
def test_win_after_midnight_is_charged_to_day_of_its_bid(carry_over, left):
    live = make_live(protocol=make_protocol("daily", carry_over=carry_over))
    live.bid(0.1, MIDNIGHT - 1, id="yesterday")
    live.observe(live.bid(0.1, MIDNIGHT) < 0)
    assert live.held == (100 if carry_over else 0)
    live.observe(True, 40, id="yesterday")
    assert (live.totals.cost, live.totals.budget_left, live.held) == (40, left, 0)


def test_empty_array_does_not_replace_an_unobserved_bid():
    live = make_live()
    live.bid(0.1, NOON)
    with pytest.raises(InputError, match="call observe"):
        live.bid(np.empty(0), np.empty(0, int))
    live.observe(True, 20)
    assert live.totals.cost == 20


def test_loss_in_a_list_is_not_booked_as_a_win():
    live = Live(Lin(b0=50), reference.make_random_campaign().train, 1000, 100)
    live.bid(0.1)
    live.observe([False], 20)
    assert live.totals.cost == 0


def test_bids_with_and_without_an_id_share_the_budget():
    live = make_live(250)
    assert [live.bid(0.1, NOON, id=1), live.bid(0.1, NOON), live.bid(0.1, NOON, id=2)] == [100, 100, 50]


def test_rejected_call_leaves_state_unchanged():
    live = make_live()
    live.bid([0.1, 0.1], [NOON, NOON], id=["a", "b"])
    for call, cause in (
        (lambda: live.bid(0.1, NOON + DAY, id="a"), "earlier bid"),
        (lambda: live.bid(2.0, NOON + DAY, id="c"), "outside 0..1"),
        (lambda: live.bid("high", NOON, id="c"), "numbers"),
        (lambda: live.bid(0.1, "soon", id="c"), "a time must"),
        (lambda: live.bid(0.1, NOON, id=1.5), "an id is"),
        (lambda: live.bid([0.1, 0.1], [NOON, NOON], id=["c", "c"]), "id of its own"),
        (lambda: live.observe(True, id="a"), "needs the cost"),
        (lambda: live.observe(True, [5, -1], id=["a", "b"]), "from 0"),
        (lambda: live.set_budget(float("nan")), "budget must"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
    assert (live.held, live.totals.cost) == (200, 0)
    live.observe(True, 5, id="a")
    assert (live.bid(0.1, NOON, id="c"), live.totals.budget_left) == (100, 995)


def run_one_day(live, test, before_row):
    for row, at in enumerate(np.linspace(MIDNIGHT, MIDNIGHT + DAY - 1, len(test)).astype(int).tolist()):
        before_row(row, at)
        live.observe(live.bid(test.pctr[row], at, id=row) >= test.price[row], test.price[row], id=row)
    return live.totals


@pytest.mark.parametrize("factor", [0.2, 0.7, 2])
def test_changed_budget_is_paced(factor):
    campaign = reference.make_random_campaign(rows=5000)
    budget = campaign.test.cost // 10
    live = Live(Planner(), campaign.train, budget, 5000)
    spend = {}

    def change_at_noon(row, at):
        spend[row] = live.totals.cost
        if row == 2500:
            live.set_budget(factor * budget)

    totals = run_one_day(live, campaign.test, change_at_noon)
    target = max(int(factor * budget), spend[2500])
    assert 0.97 * target <= totals.cost <= target
    assert spend[3750] == pytest.approx((spend[2500] + target) / 2, rel=0.1)


@pytest.mark.parametrize(
    "train", [reference.make_random_campaign(rows=500).train, reference.make_random_campaign(rows=30_000).train]
)
def test_flight_with_only_end_time_is_paced_by_clock(train):
    test = reference.make_random_campaign(rows=5000).test
    budget = test.cost // 10
    live = Live(Planner(), train, budget, end=MIDNIGHT + DAY)
    spend = {}
    totals = run_one_day(live, test, lambda row, at: spend.update({row: live.totals.cost}))
    assert 0.97 * budget <= totals.cost <= budget
    assert spend[2500] == pytest.approx(budget / 2, rel=0.15)


NEW_CODE = """
from numba.core.dispatcher import Dispatcher
from bidders import Planner, Rlb
from rtbcore import Live, make_protocol
from tests import EXAMPLES, reference

campaign = reference.make_timed_campaign(rows=600)
test = campaign.test
original = Dispatcher.compile
agents = Planner(), Planner(), Planner(cold_start="segment"), Rlb()
for agent, auction in zip(agents, ["second", "first", "first", "second"]):
    Dispatcher.compile = original
    live = Live(agent, campaign.train, 10_000, protocol=make_protocol("daily", auction=auction))
    Dispatcher.compile = lambda self, types: print(self, types) or original(self, types)
    for row in range(200):
        at = row if row % 2 else slice(row, row + 1)
        offer = live.bid(test.pctr[at], test.time[at], id=row, floor=test.floor[at], segment=test.floor[at])
        live.observe(offer >= test.price[at], test.price[at], id=row)
"""


@pytest.mark.slow
def test_bid_after_construction_compiles_nothing():
    done = subprocess.run([sys.executable, "-c", NEW_CODE], capture_output=True, text=True, cwd=EXAMPLES.parent)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
