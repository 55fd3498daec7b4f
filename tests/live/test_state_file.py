"""Saving and loading a `Live`."""

import copy
import json
import re
from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bidders import Bslb, Cmdp, Lin, Pid, Planner, Rlb
from learners import Sac, from_policy, train
from rtbcore import EpisodeAgent, InputError, Live, Log, make_protocol
from rtbcore.live import snapshot, state_file
from rtbcore.utils.time_zones import DAY, HOUR
from tests import reference
from tests.live import stored_states

STORED = Path(__file__).parents[1] / "stored" / "live-state-v1.npz"
NOON = int(np.datetime64("2024-05-06T12:00", "ms").astype(int))


class Wanderer(EpisodeAgent):
    """A user's agent that draws, and keeps what it likes."""

    def fit(self, task):
        self.rng = np.random.default_rng(task.seed)
        self.lam = task.best_lambda()
        self.costs = deque(maxlen=3)
        self.shrink = lambda cost: cost / (cost + 100)

    def act(self, state):
        self.costs.append(state.cost)
        self.lam *= self.rng.lognormal(0, 0.05)
        return self.lam * (1 + self.shrink(sum(self.costs)))


class OwnPlanner(Planner):
    """A user's subclass of a built-in agent."""


@pytest.fixture(scope="module")
def policy():
    return from_policy(train(Sac(updates=20), reference.make_random_campaign()))


def offers_of(live, test, protocol, restart):
    """Each notice comes ten requests late, and every fifth request has no id."""
    prices = reference.compute_effective_prices(test, protocol)
    offers = []
    for row in range(len(test)):
        known = {"lookalike": test.lookalike[row], "floor": test.floor[row], "segment": test.features["segment"][row]}
        offers.append(live.bid(test.pctr[row], test.time[row], id=row if row % 5 else None, **known))
        if row == len(test) // 2:
            live.set_budget(3000)
        live = restart(live, row)
        due = row - 10 if row % 5 else row
        if due >= 0:
            cost = None if protocol.rules.first_price else prices[due]
            live.observe(offers[due] > prices[due], cost, test.click[due], id=due if row % 5 else None)
    return offers, (live.totals, live.held, live.notices)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_a_run_that_is_saved_and_loaded_ends_as_an_unbroken_one(seed, policy, tmp_path, caplog):
    agents = [Planner(), Pid(kp=0.1, ki=0.2), Rlb(), Cmdp(), Bslb(lookalike="zscore"), Planner(cold_start="segment")]
    agent = [*agents, policy, Wanderer(), OwnPlanner()][seed % 9]
    campaign = reference.make_timed_campaign(seed, 400, days=2)
    test = campaign.test
    protocol = reference.make_random_protocol(seed)
    if agent.under_cap == "refuse":
        protocol = make_protocol(protocol, max_cpc=None)
    auctions = len(test)
    if seed % 9 == 8:  # paced by the clock
        protocol = make_protocol()
        auctions = None
    restarts = np.random.default_rng(seed).choice(len(test), 3)

    def restart(live, row):
        if row not in restarts:
            return live
        live.save(tmp_path / "state")
        return Live.load(tmp_path / "state", agent, campaign.train)

    def new():
        return Live(agent, campaign.train, 2000, auctions, protocol, end=test.time[-1], seed=seed, timeout=HOUR // 1000)

    unbroken_offers, unbroken_books = offers_of(new(), test, protocol, lambda live, row: live)
    offers, books = offers_of(new(), test, protocol, restart)
    np.testing.assert_array_equal(offers, unbroken_offers)
    assert books == unbroken_books
    assert not caplog.text


def plain_log():
    rows = np.arange(200)
    return Log.of((rows % 10 + 1) / 1000, rows % 50 + 1, rows % 40 == 0)


def under_way():
    """What the stored sample holds: a win of 7 ticks, a loss and an outstanding bid, at a tenth of a flight."""
    live = Live(Lin(b0=50), plain_log(), 1000, 30)
    for name in ("won", "lost", "outstanding"):
        live.bid(0.01, NOON, id=name)
    live.observe([True, False], 7, id=["won", "lost"])
    live.set_budget(900)
    return live


def test_the_stored_sample_opens():
    live = Live.load(STORED, Lin(b0=50), plain_log())
    twin = under_way()
    for one in (live, twin):
        assert (one.totals.budget_left, one.held) == (893, 19)
        one.observe([True, True], [7, 5], id=["won", "outstanding"])
        one.click("won")
    assert live.bid(0.01, NOON, id="next") == twin.bid(0.01, NOON, id="next")
    assert live.totals == twin.totals == (2, 1, 12, pytest.approx(0.02), 888)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", stored_states.NAMES)
def test_stored_state_continues_with_the_recorded_bids(name, version, caplog):
    """The expected bids are those of the code that wrote the state, in a run that was never interrupted."""
    expected = json.loads((STORED.parent / "expected" / f"live-state-{name}.json").read_text())
    expected = expected.get(f"version_{version}", expected)
    live = Live.load(STORED.with_name(f"live-state-v{version}-{name}.npz"), *stored_states.make_model(name))
    assert [*live.totals, live.held] == pytest.approx(expected["totals_and_held"])
    rows = range(stored_states.SAVED_AT, stored_states.SAVED_AT + len(expected["offers"]))
    offers = stored_states.run_requests(live, rows, expected["last_offer"])
    if "version_2" in expected:  # In version 1, `planner` and the guard had another forecast.
        assert sum(offers) == pytest.approx(sum(expected["offers"]), rel=0.01)
    else:
        assert offers == pytest.approx(expected["offers"])
    assert not caplog.text


def test_version_1_state_keeps_traffic_history_and_price_shift_of_its_forecast():
    live = Live.load(STORED.with_name("live-state-v1-planner.npz"), *stored_states.make_model("planner"))
    (record,) = live.agent.forecast.records
    assert record["episode_count"] == 47
    assert record["requests"][-1] > 47 * 12
    assert record["shift"].all() and record["losses"].all()


def test_version_1_state_saved_after_an_outlier_keeps_the_spend_of_the_true_day():
    """Version 1 saved it after 600 requests, which cost 4,127 of 8,000 ticks, and one dated three days ahead."""
    live = Live.load(Path(__file__).with_name("state-v1-after-outlier.npz"), Planner(), stored_states.make_log(0))
    stored_states.run_requests(live, [600])
    assert (live.totals.cost, live.totals.budget_left) == (4127, 8000 - 4127)


def test_version_1_state_saved_before_the_first_request_paces_by_the_clock():
    """Its flight has 8,000 ticks and ends with the day, of which half is left."""
    live = Live.load(Path(__file__).with_name("state-v1-unstarted.npz"), Planner(), stored_states.make_log(0))
    stored_states.run_requests(live, range(600, 1200))
    assert live.totals.cost == pytest.approx(8000, rel=0.02)


@pytest.mark.parametrize("name", stored_states.NAMES)
def test_stored_state_is_saved_again_with_equal_contents(name, tmp_path):
    path = STORED.with_name(f"live-state-v2-{name}.npz")
    Live.load(path, *stored_states.make_model(name)).save(tmp_path / "state")
    before, after = (state_file.read_state(one) for one in (path, tmp_path / "state"))
    # A built-in named tuple is restored by its field count, so its class may have been moved or renamed.
    records = (re.sub(r'"rtbcore[\w.]*:\w+"', '""', json.dumps(state.record)) for state in (after, before))
    np.testing.assert_equal(*map(json.loads, records))
    np.testing.assert_equal([array.tolist() for array in after.arrays], [array.tolist() for array in before.arrays])
    assert after.record["snapshot"]["checksums"] == {}


@pytest.mark.parametrize("options", [{"auctions": 3000}, {"protocol": "daily"}, {"end": NOON + DAY // 2}])
@pytest.mark.parametrize("change", ["agent", "train", "source"])
def test_new_model_keeps_spend_and_bids_and_paces_the_rest(options, change, tmp_path, monkeypatch, caplog):
    campaign = reference.make_timed_campaign(rows=3000, days=1)
    test = campaign.test
    times = np.linspace(NOON - DAY // 2, NOON + DAY // 2 - 1, len(test)).astype(int)
    agent = OwnPlanner() if change == "source" else Planner()
    live = Live(Pid(kp=0.1, ki=0.2) if change == "agent" else agent, campaign.train, 20_000, **options)
    spend = []
    for row in range(len(test)):
        offer = live.bid(test.pctr[row], times[row], id=row)
        if row == 1500:
            live.save(tmp_path / "state")
            before = live.totals, live.held
            monkeypatch.setattr(snapshot, "compute_source_checksum", lambda module: -1)
            live = Live.load(tmp_path / "state", agent, campaign.train[change == "train" :], refit=change != "source")
            assert (live.totals, live.held) == before
        live.observe(offer >= test.price[row], test.price[row], id=row)
        spend.append(live.totals.cost)
    assert 19_000 < spend[-1] <= 20_000 and spend[1650] - spend[1500] < 0.4 * (20_000 - spend[1500])
    assert live.notices.unknown == 0
    assert ("starts as it was fitted" in caplog.text) == (change == "source")


def test_refit_with_another_tick_scale_is_refused():
    with pytest.raises(InputError, match="scale 100"):
        Live.load(STORED, Lin(b0=50), replace(plain_log(), scale=100), refit=True)


def test_refit_converts_value_to_the_new_unit(tmp_path):
    train = replace(plain_log(), value=np.linspace(1, 2, 200))
    live = Live(Lin(), train, 1000, 30)
    live.bid([1.5, 2.5], id=["a", "b"])
    live.observe(True, 3, id="a")
    live.save(tmp_path / "state")
    live = Live.load(tmp_path / "state", Planner(), replace(train, value=10 * train.value), refit=True)
    live.observe(True, 3, id="b")
    assert live.totals.value == pytest.approx(4)


def test_another_agent_or_training_log_is_refused(policy, tmp_path):
    log = plain_log()
    for agent, train_log, cause in (
        (Planner(), log, "another agent: Lin, not Planner"),
        (Lin(b0=51), log, "its b0 was 50"),
        (Lin(b0=50), log[1:], "another training log"),
        (Lin(b0=50), replace(log, price=log.price + 1), "differ in their rows"),
    ):
        with pytest.raises(InputError, match=cause):
            Live.load(STORED, agent, train_log)
    Live(policy, log, 1000, 100).save(tmp_path / "state")
    other = copy.copy(policy)
    other.weights = [2 * layer for layer in policy.weights]
    with pytest.raises(InputError, match="other weights"):
        Live.load(tmp_path / "state", other, log)


def test_load_with_further_features_resumes_with_the_saved_ones(tmp_path):
    log = reference.make_timed_campaign().train
    live = Live(Planner(), replace(log, features={}), 10_000, 1000, make_protocol(auction="first"))
    live.observe(live.bid(0.01) > 0)
    live.save(tmp_path / "state")
    assert Live.load(tmp_path / "state", Planner(), log).bid(0.02) == live.bid(0.02)

    Live(Planner(), log, 10_000, 1000).save(tmp_path / "state")
    with pytest.raises(InputError, match="differ in their features"):
        Live.load(tmp_path / "state", Planner(), replace(log, features={}))


def test_a_damaged_foreign_or_newer_file_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "state"
    whole = STORED.read_bytes()
    for content in (b"", b"a text", whole[: len(whole) // 2], whole.replace(b"893", b"993")):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            Live.load(path, Lin(b0=50), plain_log())
    with monkeypatch.context() as newer:
        newer.setattr(state_file, "FORMAT_VERSION", 99)
        under_way().save(path)
    with pytest.raises(InputError, match="version 99"):
        Live.load(path, Lin(b0=50), plain_log())


def test_a_failed_save_leaves_the_last_file(tmp_path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "full")

    live = under_way()
    live.save(tmp_path / "state")
    before = (tmp_path / "state").read_bytes()
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(InputError, match="No space"):
        live.save(tmp_path / "state")
    assert (tmp_path / "state").read_bytes() == before
