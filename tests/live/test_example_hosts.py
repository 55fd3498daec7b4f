"""The example hosts that own their process: an HTTP bidder, and a simulator in C."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from bidders import Planner
from rtbcore import Live, c_api
from tests import EXAMPLES
from tests.live.openrtb_cases import MALFORMED_REQUESTS, assert_follows_openrtb, create_request

REQUESTS = 400
BUDGET = 3000


@pytest.fixture
def bidder():
    example = runpy.run_path(str(EXAMPLES / "openrtb_bidder.py"))
    live = Live(Planner(), example["simulated_log"](), BUDGET, REQUESTS)
    with example["Bidder"](live, port=0) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def send_request(bidder, url, body=None):
    parts = urlsplit(url)
    connection = HTTPConnection(*bidder.server_address, timeout=30)
    connection.request("POST" if body else "GET", f"{parts.path}?{parts.query}".rstrip("?"), body)
    response = connection.getresponse()
    text = response.read()
    connection.close()
    return response.status, json.loads(text) if text else None


def test_http_bidder_follows_openrtb(bidder):
    bidder.live.set_budget(10**6)
    assert_follows_openrtb(lambda request: send_request(bidder, "/bid", json.dumps(request)))


def test_http_bidder_with_test_or_malformed_request_reserves_nothing(bidder):
    for request in (*MALFORMED_REQUESTS, create_request(test=1)):
        send_request(bidder, "/bid", json.dumps(request))
    assert send_request(bidder, "/bill?id=a&price=AUDIT")[0] == 204
    assert (bidder.live.held, bidder.live.totals.impressions) == (0, 0)
    send_request(bidder, "/bid", json.dumps(create_request()))
    assert bidder.live.held > 0


@pytest.mark.slow
def test_http_bidder_with_eight_clients_matches_exchange_billing(bidder):
    def auction(number):
        cents = 5 + number * 37 % 90
        request = {"id": f"r{number}", "imp": [{"id": "1", "banner": {"w": 728, "h": 90}, "bidfloor": 0.07}]}
        status, response = send_request(bidder, "/bid", json.dumps(request))
        if status == 204:
            return 0
        (bid,) = response["seatbid"][0]["bid"]
        assert (status, response["id"], bid["impid"]) == (200, request["id"], "1") and bid["price"] >= 0.07
        won = bid["price"] >= cents / 100
        notice = bid["burl"].replace("${AUCTION_PRICE}", str(cents / 100)) if won else bid["lurl"]
        assert [send_request(bidder, notice)[0] for _ in range(2)] == [204, 204]
        return cents if won else 0

    assert bidder.server_address[0] == "127.0.0.1"
    for url, body in (("/bid", "{"), ("/bid", '{"id": "a", "imp": 3}'), ("/bill?id=a&price=much", None)):
        assert send_request(bidder, url, body)[0] == 400
    with ThreadPoolExecutor(8) as pool:
        costs = [cost for cost in pool.map(auction, range(REQUESTS)) if cost]
    _, books = send_request(bidder, "/totals")
    assert (books["impressions"], books["cost"], books["held"]) == (len(costs), sum(costs), 0)
    assert 0.8 * BUDGET < sum(costs) <= BUDGET


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="it needs SIGTERM")
def test_http_bidder_keeps_its_spend_after_sigterm(tmp_path):
    command = [sys.executable, EXAMPLES / "openrtb_bidder.py", "--state", tmp_path / "state"]
    for run in (1, 2):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                url = urlsplit(process.stdout.readline().split()[-1])
                bidder = SimpleNamespace(server_address=(url.hostname, url.port))
                send_request(bidder, f"/bill?id={run}&price=0.25")
                assert send_request(bidder, "/totals")[1]["cost"] == 25 * run
            finally:
                process.send_signal(signal.SIGTERM)
        assert process.returncode == 0


@pytest.mark.slow
def test_c_simulator_starts_embedded_python(tmp_path):
    config = Path(sysconfig.get_config_var("BINDIR")) / f"python{sysconfig.get_python_version()}-config"
    if not (shutil.which("cc") and config.is_file() and sysconfig.get_config_var("Py_ENABLE_SHARED")):
        pytest.skip("embedding needs a C compiler, python3-config and a shared libpython")
    flags = subprocess.check_output([config, "--includes", "--ldflags", "--embed"], text=True).split()
    flags += ["-lm", f"-Wl,-rpath,{sysconfig.get_config_var('LIBDIR')}", "-I", c_api.HEADER.parent]
    probe = "#include <Python.h>\nint main(void) { return Py_IsInitialized(); }"
    linked = subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "probe", *flags], input=probe, text=True)
    if linked.returncode:
        pytest.skip("this Python's headers or library cannot be linked")

    subprocess.run(["cc", EXAMPLES / "c_simulator.c", "-o", tmp_path / "simulator", *flags], check=True)
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    done = subprocess.run([tmp_path / "simulator", sys.executable], capture_output=True, text=True, env=environment)
    assert re.search(r"Simulated flight: \d+ clicks, and spent (99|100)\.\d%", done.stdout), done.stdout + done.stderr
