"""`Pacer.export`, the Go evaluator of its file, and the fleet in examples/fleet."""

import json
import runpy
import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from bidders import Planner
from rtbcore import EpisodeAgent, Formula, InputError, Pacer, Protocol, Requests, Rules, make_protocol
from rtbcore.auction.formulas import write_bids
from rtbcore.data import Reading, read_log
from rtbcore.prices.shading import Shading
from tests import EXAMPLES, STORED
from tests.live.openrtb_cases import assert_follows_openrtb, create_request

WITH_FEATURES = Reading(features=True)
STRICT_FIRST_PRICE = Protocol("strict", Rules(ties_win=False, first_price=True))
FIRST_PRICE = make_protocol(auction="first")
DOMAINS = ["alpha.example", " beta.example", "007", "7.0", "é广", "NA", "unseen.example"]


class FixedLambda(EpisodeAgent):
    def act(self, state):
        return 1e-4


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES / "fleet")
        return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "fleet" / "run.py")))


@pytest.fixture(scope="module")
def bidder_path(example, tmp_path_factory):
    if not shutil.which("go"):
        pytest.skip("the example bidder needs Go")
    return example.build_bidder(tmp_path_factory.mktemp("go"))


def generate_table(row_count=3000):
    """Return auctions whose prices depend on each kind of input. The last domain occurs only in the second half."""
    rng = np.random.default_rng(0)
    domain = rng.integers(len(DOMAINS) - (np.arange(row_count) < row_count // 2))
    pctr, viewability = rng.lognormal(-6, 1, row_count), rng.random(row_count)
    floor = rng.choice([0, 10, 60], row_count)
    price = rng.lognormal(2 + 0.4 * domain + (viewability > 0.5) + (pctr > 0.003) + (floor == 10), 0.2).astype(int)
    viewability[::17] = np.nan
    columns = {"click": rng.random(row_count) < pctr, "price": np.maximum(price, floor), "pctr": pctr, "floor": floor}
    return pd.DataFrame(columns | {"domain": np.take(DOMAINS, domain), "viewability": viewability})


def run_evaluator(bidder_path, function_path, requests=()):
    command = [bidder_path, "-evaluate", "-function", function_path]
    return subprocess.run(command, input="\n".join(map(json.dumps, requests)), capture_output=True, text=True)


def assert_go_matches_replay_bids(bidder_path, path, table, agent, protocol):
    """Fit `agent` to the first half of `table`, and compare the bids on all its rows. Go hashes the cells' texts."""
    log = read_log(table, WITH_FEATURES)
    pacer = Pacer(agent, log[: len(log) // 2], 10_000, len(log), protocol)
    pacer.export(path)
    lam = log.pctr.mean() / np.random.default_rng(0).lognormal(4.5, 1.5, len(log))
    floors = np.zeros(len(log), int) if log.floor is None else log.floor
    expected = log.pctr / lam
    if shading := pacer.agent.shading:
        expected = shading.shade_bids(Requests.of(log), expected)
    else:
        write_bids(expected.copy(), 1.0, Formula.named(agent.formula, agent.c), expected)
    expected = np.minimum(expected.astype(np.int64), pacer._task.rules.cap)
    expected[expected < floors] = 0

    is_numeric = {name: feature.dtype.kind == "f" for name, feature in log.features.items() if name in table}
    requests = [
        {
            "pctr": row["pctr"],
            "lambda": lam[index],
            "floor": str(floors[index]),
            "first_price": True,
            "categories": {name: str(row[name]) for name in is_numeric if not is_numeric[name]},
            "numbers": {name: row[name] for name in is_numeric if is_numeric[name] and not pd.isna(row[name])},
        }
        for index, row in enumerate(table.to_dict("records"))
    ]
    done = run_evaluator(bidder_path, path, requests)
    assert done.returncode == 0, done.stderr
    assert np.count_nonzero(expected) > len(log) / 2
    np.testing.assert_array_equal(np.array(done.stdout.split(), np.int64), expected)
    return json.loads(path.read_text())


@pytest.mark.parametrize("protocol", [FIRST_PRICE, make_protocol(STRICT_FIRST_PRICE, max_bid=55)])
def test_go_evaluator_with_shading_matches_python(bidder_path, tmp_path, protocol):
    document = assert_go_matches_replay_bids(bidder_path, tmp_path / "f.json", generate_table(), Planner(), protocol)
    kinds = {node["split"]["kind"] for node in document["shading"]["nodes"] if node["split"]}
    assert kinds == {"category", "number", "pctr", "floor"} and document["shading"]["has_binding_floors"]


@pytest.mark.parametrize("formula", ["linear", "ortb1", "ortb2"])
def test_go_evaluator_with_formula_matches_python(bidder_path, tmp_path, formula):
    agent = FixedLambda()
    agent.set_formula(Formula.named(formula, 47.3))
    document = assert_go_matches_replay_bids(bidder_path, tmp_path / "f.json", generate_table(600), agent, "whole")
    assert document["ceiling"] == str(2**62)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "protocol"),
    [("2997.*", FIRST_PRICE), ("season2.*", FIRST_PRICE), ("season2.*", STRICT_FIRST_PRICE)],
)
def test_go_evaluator_on_real_requests_matches_python(bidder_path, real_data, tmp_path, pattern, protocol):
    files = sorted((real_data / "features").glob(pattern), reverse=True)
    table = pd.concat([pd.read_csv(file, keep_default_na=False) for file in files], ignore_index=True)
    if "time" in table:
        table = table.drop(columns="time").rename(columns={"reserve": "floor"})
    document = assert_go_matches_replay_bids(bidder_path, tmp_path / "f.json", table, Planner(), protocol)
    assert document["shading"]["has_binding_floors"] == ("floor" in table)


def test_go_evaluator_loads_stored_sample_and_rejects_changed_ones(bidder_path, tmp_path):
    sample = STORED / "bid-function-v1.json"
    assert run_evaluator(bidder_path, sample).returncode == 0
    for change, message in (({"version": 2}, "version 2"), ({"ceiling": "3"}, "test vector")):
        (tmp_path / "f.json").write_text(json.dumps(json.loads(sample.read_text()) | change))
        done = run_evaluator(bidder_path, tmp_path / "f.json")
        assert done.returncode == 1 and message in done.stderr


def test_export_has_stored_keys_no_labels_and_no_inexact_integers(tmp_path):
    def parse_exact_integer(text):
        assert abs(int(text)) <= 2**53
        return int(text)

    Pacer(Planner(), read_log(generate_table(), WITH_FEATURES), 10_000, 1000, FIRST_PRICE).export(tmp_path / "f.json")
    text = (tmp_path / "f.json").read_text()
    document = json.loads(text, parse_int=parse_exact_integer, parse_constant=pytest.fail)
    stored = json.loads((STORED / "bid-function-v1.json").read_text())
    assert document.keys() == stored.keys() and document["hash"] == stored["hash"]
    assert '"domain"' in text and ".example" not in text


def test_export_with_custom_shading_raises_and_keeps_file(tmp_path):
    class CustomShading(Shading):
        pass

    class CustomAgent(FixedLambda):
        def fit(self, task):
            self.shading = CustomShading(task.shading().model, task.rules)

    (tmp_path / "f.json").write_text("old")
    pacer = Pacer(CustomAgent(), read_log(generate_table(200)), 1000, 1000, FIRST_PRICE)
    with pytest.raises(InputError, match="cannot export CustomAgent"):
        pacer.export(tmp_path / "f.json")
    assert (tmp_path / "f.json").read_text() == "old"


@pytest.mark.slow
def test_fleet_with_restarts_keeps_budget_and_value(example, bidder_path, tmp_path):
    if missing := example.find_missing_requirements():
        pytest.skip(f"the fleet needs {' and '.join(missing)}")
    log, requests = example.simulate_auctions(seed=1, start=example.START)
    now = example.START

    def post_request(request, time=now):
        return fleet.send_request("bidder 1", time, "/bid", request)

    with example.start_fleet(tmp_path, bidder_path) as fleet:
        fleet.update_pacer(now)
        assert_follows_openrtb(post_request)
        notice = post_request(create_request())[1]["seatbid"][0]["bid"][0]["burl"]
        for url, status in ((notice, 400), (notice.replace("pctr=0.01", "pctr=1"), 403)):
            assert fleet.send_request("bidder 3", now, url)[0] == status
        assert fleet.send_request("bidder 3", now, notice.replace("${AUCTION_PRICE}", "AUDIT"))[0] == 204
        assert fleet.read_totals() == {}
        lambda_expiry = now + 3 * example.MINUTE
        assert [post_request(create_request(), lambda_expiry + delay)[0] for delay in (0, 1)] == [200, 204]

        billed = example.run_flight(fleet, log, requests, example.OUTAGES)
        totals = fleet.read_totals()

    value = log.pctr[billed > 0].sum()
    assert totals == pytest.approx({"impression_count": np.count_nonzero(billed), "cost": billed.sum(), "value": value})
    assert 0.97 * example.BUDGET <= billed.sum() <= 1.02 * example.BUDGET
    assert value >= 0.95 * example.compute_replay_value(log)
    pacer_kill, pacer_restart = example.OUTAGES["pacer"]
    win_minutes = set((log.time[billed > 0] - now) // example.MINUTE)
    assert not win_minutes & set(range(pacer_kill + 2, pacer_restart))  # λ was last renewed at `pacer_kill - 1`
