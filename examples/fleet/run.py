"""Start Redis, one pacer and four Go bidders on free loopback ports, and send them a flight of simulated traffic.

    python examples/fleet/run.py [--faults]

It needs `go`, `redis-server` and the Python package `redis`. The clock is simulated too, so the flight takes seconds.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from traffic import BUDGET, END, MINUTE, PROTOCOL, START, TICKS_PER_CPM, simulate_auctions, simulate_training_log

from bidders import Planner
from rtbcore import Campaign, replay

SOURCE_DIRECTORY = Path(__file__).parent
BIDDER_NAMES = ("bidder 1", "bidder 2", "bidder 3", "bidder 4")
OUTAGES = {"bidder 2": (40, 42), "pacer": (80, 85), "redis": (130, 132)}  # the minutes of each kill and restart
REPEAT_PROBABILITY = 0.1  # that the exchange sends an acknowledged notice again
HTTP_TIMEOUT_SECONDS = 60


def find_missing_requirements():
    """Return the names of the programs and packages that are not installed."""
    missing = [program for program in ("go", "redis-server") if not shutil.which(program)]
    return missing if importlib.util.find_spec("redis") else [*missing, "the Python package redis"]


def build_bidder(output_directory):
    """Compile the Go bidder into `output_directory`, and return its path."""
    path = output_directory / "bidder"
    subprocess.run(["go", "build", "-buildvcs=false", "-o", path], cwd=SOURCE_DIRECTORY / "bidder", check=True)
    return path


class Fleet:
    """The processes, by name. Each method returns only after the process has acknowledged it."""

    def __init__(self, directory, bidder_path):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.redis_port = port = probe.getsockname()[1]
        function_path = directory / "bidder.json"
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--dir", directory, "--save", ""]
        pacer = [sys.executable, SOURCE_DIRECTORY / "pacer.py", "--redis-port", port, "--export", function_path]
        bidder = [bidder_path, "-redis", f"127.0.0.1:{port}", "-function", function_path, "-simulated-clock"]
        self.commands = {  # in start order, each with the output that shows that it is ready
            "redis": ([*redis, "--appendonly", "yes", "--appendfsync", "always"], "Ready to accept connections"),
            "pacer": ([*pacer, "--budget", BUDGET, "--end", END, "--simulated-clock"], "Pacing"),
            **dict.fromkeys(BIDDER_NAMES, (bidder, "Bidding at")),
        }
        self.environment = os.environ | {"NOTICE_KEY": secrets.token_hex(), "GOMAXPROCS": "1"}  # one core each
        self.processes = {}
        self.connections = {}  # to the running bidders

    def start_process(self, name):
        command, ready_text = self.commands[name]
        self.processes[name] = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=self.environment
        )
        line = self.wait_for_output(name, ready_text)
        if name in BIDDER_NAMES:
            self.connections[name] = HTTPConnection(urlsplit(line.split()[-1]).netloc, timeout=HTTP_TIMEOUT_SECONDS)

    def wait_for_output(self, name, text):
        """Return the next line of the process `name` that contains `text`."""
        output = ""
        for line in self.processes[name].stdout:
            if text in line:
                return line
            output += line
        raise RuntimeError(f"{name} exited before it printed {text!r}\n{output}")

    def kill_process(self, name):
        with self.processes.pop(name) as process:
            process.kill()
        if name in self.connections:
            self.connections.pop(name).close()

    def update_pacer(self, now):
        """Make the pacer, if it is running, renew λ at the simulated time `now`."""
        if "pacer" in self.processes:
            print(now, file=self.processes["pacer"].stdin, flush=True)
            self.wait_for_output("pacer", f"time {now}")

    def send_request(self, name, now, url, document=None):
        """POST `document`, or else GET `url`, at the bidder `name`. Return the status and any JSON response."""
        connection = self.connections[name]
        body = None if document is None else json.dumps(document).encode()
        path = urlsplit(url)._replace(scheme="", netloc="").geturl()
        connection.request("POST" if body else "GET", path, body, {"X-Simulated-Time": now})
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")

    def read_totals(self):
        import redis

        with redis.Redis("127.0.0.1", self.redis_port, decode_responses=True) as client:
            return {name: float(total) for name, total in client.hgetall("totals").items()}


@contextlib.contextmanager
def start_fleet(directory, bidder_path):
    """Yield a running `Fleet` that keeps its files in `directory`, and kill its processes afterwards."""
    fleet = Fleet(directory, bidder_path)
    try:
        for name in fleet.commands:
            fleet.start_process(name)
        yield fleet
    finally:
        for name in reversed(list(fleet.processes)):
            fleet.kill_process(name)


def run_flight(fleet, log, requests, outages):
    """Act as the exchange for the `requests` of `log`, with `outages` as in OUTAGES. Return each row's cost."""
    rng = random.Random(0)
    request_times = log.time[[int(request["imp"][0]["id"]) for request in requests]]
    billed = np.zeros(len(log), int)
    notices = []  # URLs to send: each until a bidder acknowledges it, and some again

    def send_to_any_bidder(now, url, document=None):
        return fleet.send_request(rng.choice(sorted(fleet.connections)), now, url, document)

    for minute, start in enumerate(range(START, END, MINUTE)):
        for name, (kill_minute, restart_minute) in outages.items():
            if minute == kill_minute:
                fleet.kill_process(name)
            elif minute == restart_minute:
                fleet.start_process(name)
        fleet.update_pacer(start)
        for index in range(*np.searchsorted(request_times, [start, start + MINUTE])):
            status, response = send_to_any_bidder(int(request_times[index]), "/bid", requests[index])
            for bid in response["seatbid"][0]["bid"] if status == HTTPStatus.OK else []:
                row, ticks = int(bid["impid"]), round(bid["price"] * TICKS_PER_CPM)
                if ticks >= log.price[row]:
                    billed[row] = ticks
                    notices.append(bid["burl"].replace("${AUCTION_PRICE}", str(bid["price"])))
        notices = [
            url
            for url in notices
            if send_to_any_bidder(start + MINUTE, url)[0] != HTTPStatus.NO_CONTENT or rng.random() < REPEAT_PROBABILITY
        ]
    return billed


def compute_replay_value(log):
    """Return the expected clicks that the same agent wins in a replay of `log`."""
    campaign = Campaign("fleet", simulate_training_log(), log, "simulated")
    money = BUDGET / TICKS_PER_CPM / 1000
    return replay(campaign, Planner(), money=money, protocol=PROTOCOL)["value"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", action="store_true", help="kill and restart a bidder, the pacer and Redis")
    options = parser.parse_args()
    if missing := find_missing_requirements():
        sys.exit(f"install {' and '.join(missing)} to run the fleet")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the processes are killed
    log, requests = simulate_auctions(seed=1, start=START)
    with tempfile.TemporaryDirectory() as name, start_fleet(Path(name), build_bidder(Path(name))) as fleet:
        billed = run_flight(fleet, log, requests, OUTAGES if options.faults else {})
        booked = fleet.read_totals()["cost"]
    value = log.pctr[billed > 0].sum()
    print(f"Simulated traffic: {len(log):,} imps for {len(BIDDER_NAMES)} bidders, {np.count_nonzero(billed):,} won")
    print(f"Billed {billed.sum():,} ticks, {billed.sum() / BUDGET:.1%} of the budget; Redis has booked {booked:,.0f}")
    print(f"Expected clicks: {value:.2f}, {value / compute_replay_value(log):.1%} of a replay's")


if __name__ == "__main__":
    main()
