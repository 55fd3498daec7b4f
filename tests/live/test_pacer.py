"""`Pacer`: its pacing by lagging totals, and its handling of irregular and invalid updates."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidders import Pid, Planner
from bidders.blind import Const
from learners import Sac
from rtbcore import PROTOCOLS, EpisodeAgent, InputError, Pacer, make_protocol, replay
from rtbcore.utils.time_zones import DAY, HOUR
from tests import reference
from tests.live.exchange import START
from tests.live.fleet import MINUTE, TOTAL_NAMES, add_train_times, run_fleet

CAMPAIGN = reference.make_random_campaign(rows=20_000, price_factor=1.2)
TRAIN = add_train_times(CAMPAIGN)
BUDGET = CAMPAIGN.test.cost // 8
END = START + DAY


class Recorder(EpisodeAgent):
    def fit(self, task):
        self.states = []

    def act(self, state):
        self.states.append(state)
        return 1 / (1 + state.budget_left)


def make_totals(count, cost=None):
    return dict(zip(TOTAL_NAMES, (count, count // 4, count if cost is None else cost, count / 512), strict=True))


@pytest.mark.parametrize(
    ("agent", "options", "has_sample"),
    [
        (Planner(), {"end": END}, True),
        (Planner(), {"end": END}, False),
        (Planner(), {"auctions": len(CAMPAIGN.test)}, True),
        (Pid(), {"protocol": "daily"}, True),
        (Sac(updates=1, actions="plan"), {"end": END}, True),
    ],
)
def test_pacer_with_lagging_totals_keeps_replay_value(agent, options, has_sample):
    agent = agent.trained(CAMPAIGN, PROTOCOLS["whole"], seed=0)
    result = replay(CAMPAIGN, agent, "1/8")
    pacer = Pacer(agent, TRAIN, result.flight_budget, **options)
    totals = run_fleet(pacer, CAMPAIGN.test, has_sample=has_sample)
    assert totals["value"] >= 0.98 * result["value"]
    assert 0.97 <= totals["cost"] / result.flight_budget <= 1.01


@pytest.mark.parametrize("options", [{"end": END}, {"auctions": len(CAMPAIGN.test)}, {"protocol": "daily"}])
def test_pacer_restarted_and_missing_updates_keeps_value(options):
    pacer, lam = None, math.inf

    def update(time, **totals):
        nonlocal pacer, lam
        if (time - START) % (7 * HOUR + 7 * MINUTE) == 0:
            pacer = Pacer(Planner(), TRAIN, BUDGET, **options)
        if not 3 * HOUR < time - START < 5 * HOUR:
            lam = pacer.update(time, **totals)
        return lam

    expected = run_fleet(Pacer(Planner(), TRAIN, BUDGET, **options), CAMPAIGN.test, interval=7 * MINUTE)
    totals = run_fleet(SimpleNamespace(update=update, agent=Planner()), CAMPAIGN.test, interval=7 * MINUTE)
    assert totals["value"] >= 0.98 * expected["value"]
    assert 0.97 <= totals["cost"] / BUDGET <= 1.02


def test_pacer_with_cpc_cap_keeps_it():
    cap = 2000  # ticks
    pacer = Pacer(Planner(), TRAIN, 4 * BUDGET, protocol=make_protocol(max_cpc=cap / 1000), end=END)
    totals = run_fleet(pacer, CAMPAIGN.test, interval=5 * MINUTE)
    assert 0.9 * cap <= totals["cost"] / totals["value"] <= 1.02 * cap


@settings(max_examples=10)
@given(st.lists(st.integers(0, 200), max_size=30), st.sampled_from([{"end": END}, {"auctions": 10**5}]))
def test_update_repeated_or_out_of_order_equals_ordered_updates(steps, options):
    pacer, ordered = (Pacer(Recorder(), None, 150_000, **options) for _ in range(2))
    latest = -1
    for step in steps:
        time, totals = START + step * 10 * MINUTE, make_totals(1000 * step)
        if step > latest:
            latest, expected = step, ordered.update(time, **totals)
        assert pacer.update(time, **totals) == expected
        assert (expected == math.inf) == (latest >= (144 if "end" in options else 150))
    assert pacer.get_status() == ordered.get_status()


def test_update_with_sample_shows_agent_all_requests():
    pacer = Pacer(Recorder(), None, 10**13, end=END)
    pacer.update(START, **make_totals(0))
    pacer.update(START + 30 * MINUTE, **make_totals(10**12), pctr_sample=[0.5, 0.25])
    first, *later = pacer.agent.states
    assert [state.pctr.tolist() for state in later] == [[0.5, 0.25]] * 2
    assert sum(state.auctions for state in later) == sum(state.cost for state in later) == 10**12
    assert {state.reported.lam for state in later} == {1 / (1 + first.budget_left)}


def test_set_budget_stops_and_resumes_bids():
    pacer = Pacer(Recorder(), None, 1000, end=END)
    assert pacer.update(START, **make_totals(400)) == 1 / 601
    pacer.set_budget(400)
    assert pacer.update(START + MINUTE, **make_totals(0)) == math.inf
    pacer.set_budget(2000)
    assert pacer.update(START + HOUR, **make_totals(400)) == 1 / 1601


def test_daily_totals_restart_at_midnight_and_ignore_the_previous_day():
    pacer = Pacer(Recorder(), None, 1000, protocol="daily")
    pacer.update(START, **make_totals(0))
    assert pacer.update(END - MINUTE, **make_totals(1000)) == math.inf
    assert pacer.update(END, **make_totals(1001)) == math.inf  # lagging
    assert pacer.update(END + MINUTE, **make_totals(5)) == 1 / 1001
    assert pacer.update(END - MINUTE, **make_totals(1000)) == 1 / 1001  # late
    assert pacer.get_status()["cost"] == 5
    assert pacer.update(END + 3 * DAY + HOUR, **make_totals(300)) == 1 / 701


def test_daily_after_wrong_future_time_returns_to_today():
    pacer = Pacer(Recorder(), None, 1000, protocol="daily")
    pacer.update(START + 9 * DAY, **make_totals(0))
    lams = [pacer.update(START + minute * MINUTE, **make_totals(500 * minute)) for minute in range(3)]
    assert lams[-1] == math.inf


def test_daily_with_span_prorates_budget_and_bids_only_inside():
    pacer = Pacer(Recorder(), None, 1000, protocol="daily", span=(START + 12 * HOUR, END + 6 * HOUR - 1))
    lams = [pacer.update(START + hour * HOUR, **make_totals(0)) for hour in (11, 12, 23, 24, 29, 30, 29, 50)]
    assert lams == [math.inf, 1 / 501, 1 / 501, 1 / 251, 1 / 251, math.inf, math.inf, math.inf]


def test_pacer_with_value_column_returns_lambda_in_money():
    lams = []
    for train, factor in ((TRAIN, 1), (replace(TRAIN, value=TRAIN.pctr * 1000), 1000)):
        pacer = Pacer(Planner(), train, BUDGET, end=END)
        pacer.update(START, **make_totals(0))
        lams.append(pacer.update(START + HOUR, **make_totals(800), pctr_sample=TRAIN.pctr * factor) / factor)
    assert lams[1] == pytest.approx(lams[0], rel=0.02)


@pytest.mark.parametrize(
    ("name", "invalid"),
    [
        ("request_count", -1),
        ("impression_count", None),
        ("cost", 1.5),
        ("cost", "7"),
        ("cost", math.inf),
        ("value", math.nan),
        ("pctr_sample", [0.1, np.nan]),
        ("pctr_sample", [2]),
        ("pctr_sample", [[0.1], [0.1, 0.2]]),
    ],
)
def test_update_with_invalid_argument_names_it_and_changes_nothing(name, invalid):
    pacer = Pacer(Recorder(), None, 1000, end=END)
    pacer.update(START, **make_totals(10))
    expected = pacer.get_status()
    with pytest.raises(InputError, match=f"`{name}=` must"):
        pacer.update(START + HOUR, **make_totals(20) | {name: invalid})
    assert pacer.get_status() == expected


@pytest.mark.parametrize(
    ("agent", "protocol", "message"),
    [
        (Const(), "whole", "const, which computes each bid"),
        (Planner(cold_start="site"), "whole", "planner with cold_start='site'"),
        (Planner(), "rlb", "the protocol rlb"),
        (Planner(), make_protocol("daily", carry_over=True), "carry_over=True"),
    ],
)
def test_pacer_with_unsupported_agent_or_protocol_names_it(agent, protocol, message):
    with pytest.raises(InputError, match=message):
        Pacer(agent, TRAIN, BUDGET, protocol=protocol, end=END)
