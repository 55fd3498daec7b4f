"""Embedding: the live object, the C entry point and the example hosts."""

import ctypes
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from bidders import Bslb, Cmdp, Lin, Pid, Planner, Rlb
from learners import Sac, from_policy, train
from rtbcore import Campaign, InputError, Live, Log, c_api, make_protocol, replay
from tests import EXAMPLES, reference


def make_campaign(protocol, seed, row_count):
    """Return a campaign that has floors only if `protocol` enforces them, since `Live` never bids below a floor."""
    campaign = reference.make_timed_campaign(seed, row_count)
    if protocol.floors:
        return campaign
    logs = (replace(log, floor=np.zeros_like(log.floor)) for log in (campaign.train, campaign.test))
    return Campaign(campaign.name, *logs, campaign.source)


def run_host(live, log, protocol, size):
    """Runs the auctions one at a time if `size` is None, and else in arrays."""
    prices, rules, at = np.array(reference.compute_effective_prices(log, protocol)), protocol.rules, 0
    while at < len(log):
        rows = at if size is None else slice(at, at + size)
        extras = {"lookalike": log.lookalike[rows], "floor": log.floor[rows] * protocol.floors}
        extras["features"] = {"segment": log.features["segment"][rows]}
        bids = live.bid(log.pctr[rows], log.time[rows], exact=True, **extras)
        rows = at if size is None else slice(at, at + len(bids))
        won = bids >= prices[rows] if rules.ties_win else bids > prices[rows]
        live.observe(won, bids if rules.first_price else prices[rows], log.click[rows])
        at += np.size(bids)
    return live.totals


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "sac.safetensors"
    train(Sac(updates=100), reference.make_random_campaign()).save(path)
    return from_policy(path)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(21))
def test_live_equals_replay(seed, policy):
    agents = (
        Planner(),
        Pid(kp=0.1, ki=0.2),
        Rlb(),
        Cmdp(),
        Bslb(lookalike="zscore"),
        Planner(cold_start="segment"),
        policy,
    )
    protocol = make_protocol(reference.make_random_protocol(seed), max_bid=(None, 60, 150.5)[seed % 3])
    campaign, agent = make_campaign(protocol, seed, 2500), agents[seed % 7]
    if agent.under_cap == "refuse":
        protocol = make_protocol(protocol, max_cpc=None)
    result, test = replay(campaign, agent, "1/10", protocol, seed=seed), campaign.test
    for size in (None, 300):
        told = {"span": protocol.span(test)} if protocol.daily else {"end": int(test.time[-1])}
        live = Live(agent, campaign.train, result.flight_budget, len(test), protocol, **told, seed=seed)
        totals = run_host(live, test, protocol, size)
        assert totals[:3] == (result["impressions"], result["clicks"], result["cost"])
        assert totals.value == pytest.approx(result["value"], rel=1e-6)
        assert totals.budget_left == result.episodes["budget_left"][-1, -1]


@pytest.mark.parametrize("size", [7, 500, 30_000])
def test_bid_on_arrays_stays_within_budget(size):
    campaign = reference.make_random_campaign()
    live, test = Live(Lin(b0=500), campaign.train, 20_000, 5000), campaign.test
    for at in range(0, len(test), size):
        bids = live.bid(test.pctr[at : at + size])
        assert len(bids) == len(test.pctr[at : at + size])
        live.observe(bids >= test.price[at : at + size], np.floor(bids))  # the most that a host may charge
    assert 0 < live.totals.cost == 20_000 - live.totals.budget_left <= 20_000


def test_invalid_host_calls_leave_state_unchanged():
    live = Live(Lin(b0=50), reference.make_random_campaign().train, 10_000, 100)
    with pytest.raises(InputError, match="no bid"):
        live.observe(True, 1)
    for pctr in (float("nan"), [0.1, 2]):
        with pytest.raises(InputError, match="outside 0..1"):
            live.bid(pctr)
    live.bid(0.01)
    with pytest.raises(InputError, match="observe"):
        live.bid(0.01)
    for cost, cause in ((-1, "from 0"), (float("inf"), "from 0"), (0.5, "whole"), ([1, 2], "each of the last 1")):
        with pytest.raises(InputError, match=cause):
            live.observe(True, cost)
    with pytest.raises(InputError, match="needs the cost"):
        live.observe(True)
    live.observe(True, 3, True)
    assert live.totals == (1, 1, 3, pytest.approx(0.01), 9997)
    with pytest.raises(InputError, match="number of auctions"):
        Live(Lin(), None, 100)


def test_cold_start_accepts_any_segment_name():
    train = reference.make_timed_campaign().train
    live = Live(Planner(cold_start="segment"), train, 10**6, 100)
    live.observe(live.bid([0.01, 0.01, 0.01], segment=["news", "sport", "news"]) > 0, 0, [1, 0, 0])
    assert (live.totals.impressions, live.totals.clicks) == (3, 1)
    with pytest.raises(InputError, match="holds the segment"):
        live.bid(0.01)


def test_first_price_win_costs_its_bid():
    live = Live(Lin(b0=50), reference.make_random_campaign().train, 10_000, 100, make_protocol(auction="first"))
    offer = live.bid(0.01)
    live.observe(True)
    assert live.totals.cost == offer > 0


def test_bid_with_timestamps_in_another_unit_raises():
    campaign = reference.make_timed_campaign()
    live, now = Live(Planner(), campaign.train, 10_000, protocol="daily"), int(campaign.test.time[0])
    live.observe(live.bid(0.01, np.datetime64(now, "ms")) < 0)
    for time in (now / 1000, now * 1000):
        with pytest.raises(InputError, match="milliseconds"):
            live.bid(0.01, time)


def call_c(log, lam, budget, terms=None, count=None, columns=None):
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    kind = ctypes.CFUNCTYPE(ctypes.c_int32, *[pointer] * 3, number, ctypes.c_double, number, pointer, pointer)
    out, arrays = np.zeros(1, "i8,i8,i8,f8,i8"), (log.pctr, log.price.astype(np.int32), log.click)
    terms = terms and np.array([terms], "i8,f8,i8,i8,i8,i8,i8")
    status = kind(c_api.episode_address())(
        *(columns or [one.ctypes.data for one in arrays]),
        len(log) if count is None else count,
        lam,
        budget,
        None if terms is None else terms.ctypes.data,
        out.ctypes.data,
    )
    return status, out.item()


def test_c_function_equals_reference():
    for seed in range(200):
        pctr, price, click, lam, budget, formula, rules = reference.make_edge_case(seed)
        if price.max(initial=0) < 2**31:
            log = Log.of(pctr, price, click)
            status, out = call_c(log, lam, budget, (*formula, *rules))
            expected = reference.simulate_episode(log.pctr, log.price, log.click, lam, budget, formula, rules)
            assert (status, *out) == (0, *expected[:3], pytest.approx(expected[3], rel=1e-6), budget - expected[2])


def test_c_function_returns_status_codes_of_its_header():
    statuses = {name: int(number) for name, number in re.findall(r"RTB_(\w+) = (\d)", c_api.HEADER.read_text())}
    log = reference.make_random_campaign(rows=50).test
    assert call_c(log, 1e-4, 100)[0] == call_c(log, 1e-4, 100, count=0, columns=[None] * 3)[0] == statuses["OK"]
    assert call_c(log, 1e-4, 100, columns=[None] * 3)[0] == statuses["NULL_POINTER"]
    for wrong in ((0.0, 100), (1e-4, -1), (1e-4, 100, (7, 1, 1, 1, 0, 9, 0)), (1e-4, 100, None, -1)):
        assert call_c(log, *wrong)[0] == statuses["BAD_ARGUMENT"]
    bad = Log(np.full(50, np.nan, np.float32), log.price, log.click)
    assert call_c(bad, 1e-4, 100) == (statuses["BAD_DATA"], (0, 0, 0, 0, 0))


BARE = """
import runpy, sys
from importlib.metadata import packages_distributions
allowed = {"numpy", "numba", "llvmlite", "rtbcore", "bidders"}
sys.modules.update({name: None for name in packages_distributions() if name not in allowed | set(sys.modules)})
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("njit_host.py", r"spent 9\d\.\d% of"),
        ("market.py", r"planner .* (99|100)\.\d%"),
        ("c_host.py", r"status 0: .* 9\d\.\d%"),
    ],
)
def test_example_hosts_need_only_numpy_and_numba(name, expected):
    if name == "c_host.py" and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    done = subprocess.run([sys.executable, "-c", BARE, EXAMPLES / name], capture_output=True, text=True)
    assert re.search(expected, done.stdout) and "imulated" in done.stdout, done.stdout + done.stderr
