"""A threaded HTTP bidder on loopback that answers OpenRTB 2.6 requests, and takes billing and loss notices.

    python examples/openrtb_bidder.py --port 8080 --state campaign.live

POST /bid takes a bid request, GET /bill, /loss and /click take notices, and GET /totals returns the totals. Its
training log and its click model are simulated: put in your own. The state is saved every few seconds, and on Ctrl-C or
SIGTERM. The next start resumes from it.

A `Live` is fitted to one auction type, here first price. A second-price request gets the same shaded bid, which is safe
but lower than optimal. For several processes, see examples/fleet.
"""

import argparse
import json
import math
import signal
import threading
import time
import uuid
from collections import namedtuple
from decimal import Decimal
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np

from bidders import Planner
from rtbcore import InputError, Live, Log, make_protocol

TICKS_PER_CPM = 100  # OpenRTB's prices are CPMs, and a tick is a cent of one
BUDGET = 50_000  # ticks
FLIGHT_SECONDS = 3600
SAVE_INTERVAL_SECONDS = 5
TRAINING_ROWS = 20_000
FIRST_PRICE, SECOND_PRICE, FIXED_PRICE = 1, 2, 3  # OpenRTB's values of `at`; only a deal has a fixed price
BANNER = 1  # OpenRTB's value of `mtype`
SEAT = "simulated-seat"
ADVERTISER = "advertiser.example"
DEAL_IDS = ("simulated-deal",)
CREATIVE_SIZES = ((300, 250), (728, 90))
MAX_PRICE_TICKS = 10**9
MAX_REQUEST_BYTES = 1_000_000
BAD_REQUEST_ERRORS = (InputError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError)

Opportunity = namedtuple("Opportunity", "impression_id width height floor deal_id is_fixed_price")


def simulated_log():
    rng = np.random.default_rng(0)
    pctr = np.minimum(rng.lognormal(-7, 1, TRAINING_ROWS), 1)
    price = rng.lognormal(4, 0.8, TRAINING_ROWS).astype(int)
    return Log.of(pctr, price, rng.random(TRAINING_ROWS) < pctr)


def predict_ctr(width, height):
    """Return a synthetic pCTR, proportional to the banner's area in pixels."""
    return width * height * 4e-8


def parse_ticks(cpm):
    """Convert the price `cpm` to ticks, rounded up."""
    ticks = math.ceil(Decimal(str(cpm)) * TICKS_PER_CPM)
    if not 0 <= ticks <= MAX_PRICE_TICKS:
        raise ValueError(f"the price {cpm} is out of range")
    return ticks


def allows_buyer(terms):
    """Return whether a BidRequest's or a Deal's allow lists and block lists admit this seat and advertiser."""
    is_allowed = SEAT in (terms.get("wseat") or [SEAT]) and ADVERTISER in (terms.get("wadomain") or [ADVERTISER])
    return is_allowed and SEAT not in terms.get("bseat", []) and ADVERTISER not in terms.get("badv", [])


def parse_impression(request, impression):
    """Return the `Opportunity` in the Imp object `impression` of `request`, or None if no bid is eligible."""
    impression_id, banner, marketplace = impression["id"], impression.get("banner"), impression.get("pmp", {})
    if banner is None:  # There is no video, audio or native creative.
        return None
    sizes = [(size.get("w"), size.get("h")) for size in banner.get("format") or [banner]]
    size = next((size for size in sizes if size in CREATIVE_SIZES), None)
    deal = next((deal for deal in marketplace.get("deals", []) if deal["id"] in DEAL_IDS and allows_buyer(deal)), {})
    terms = deal or impression  # A deal has its own floor and currency.
    floor = parse_ticks(terms.get("bidfloor", 0))
    auction_type = deal.get("at", request.get("at", SECOND_PRICE))
    is_fixed_price = bool(deal) and auction_type == FIXED_PRICE
    if not size or (marketplace.get("private_auction") and not deal):
        return None
    if floor and terms.get("bidfloorcur", "USD") != "USD":
        return None
    if auction_type not in (FIRST_PRICE, SECOND_PRICE) and not is_fixed_price:
        return None
    return Opportunity(impression_id, *size, floor, deal.get("id"), is_fixed_price)


class Bidder(ThreadingHTTPServer):
    daemon_threads = False  # closing waits for the notices in progress, so that the last save includes them
    request_queue_size = 128  # the default of 5 makes a burst of clients wait

    def __init__(self, live, port):
        super().__init__(("127.0.0.1", port), Handler)
        self.live = live
        self.url = f"http://127.0.0.1:{self.server_port}"

    def create_bid(self, opportunity, is_test):
        """Return an OpenRTB Bid object for `opportunity`, or None for no bid."""
        impression_id, width, height, floor, deal_id, is_fixed_price = opportunity
        bid_id = uuid.uuid4().hex  # an impression's own id is unique only within its request
        bid = {"id": bid_id, "impid": impression_id, "adomain": [ADVERTISER], "crid": f"{width}x{height}"}
        bid |= {"mtype": BANNER, "w": width, "h": height} | ({"dealid": deal_id} if deal_id else {})
        if is_test:  # It is not billable, so the agent must not see it.
            return bid | {"price": max(floor, 1) / TICKS_PER_CPM, "adm": "A simulated ad"}
        bid_ticks = self.live.bid(predict_ctr(width, height), id=bid_id, floor=floor)
        if not bid_ticks >= 1:
            self.live.observe(False, id=bid_id)  # no bid is sent: release its reserved budget
            return None
        return bid | {
            "price": (floor if is_fixed_price else math.floor(bid_ticks)) / TICKS_PER_CPM,
            "burl": f"{self.url}/bill?id={bid_id}&price=${{AUCTION_PRICE}}",  # a win alone is not billable
            "lurl": f"{self.url}/loss?id={bid_id}",
            "adm": f'<a href="{self.url}/click?id={bid_id}">A simulated ad</a>',
        }


class Handler(BaseHTTPRequestHandler):
    timeout = 5  # seconds; an idle client must not delay the shutdown

    def do_POST(self):
        if self.path != "/bid":
            return self.send_json(HTTPStatus.NOT_FOUND)
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= MAX_REQUEST_BYTES:
                return self.send_json(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
            request = json.loads(self.rfile.read(length))
            response = {"id": request["id"], "cur": "USD"}
            # Parse every imp before any bid, so that a malformed one leaves no budget reserved.
            opportunities = [parse_impression(request, impression) for impression in request["imp"]]
            if "USD" not in (request.get("cur") or ["USD"]) or not allows_buyer(request):
                opportunities = []
        except BAD_REQUEST_ERRORS:
            return self.send_json(HTTPStatus.BAD_REQUEST)
        bids = [self.server.create_bid(each, request.get("test") == 1) for each in opportunities if each]
        if not any(bids):
            return self.send_json(HTTPStatus.NO_CONTENT)
        return self.send_json(HTTPStatus.OK, response | {"seatbid": [{"seat": SEAT, "bid": list(filter(None, bids))}]})

    def do_GET(self):
        live = self.server.live
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        try:
            if url.path == "/totals":
                return self.send_json(HTTPStatus.OK, live.totals._asdict() | live.get_status() | {"data": "simulated"})
            if url.path == "/bill":
                if query["price"] != "AUDIT":  # the exchange's review of a creative, which is not billed
                    live.observe(True, parse_ticks(query["price"]), id=query["id"])
            elif url.path == "/loss":
                live.observe(False, id=query["id"])
            elif url.path == "/click":
                live.click(query["id"])
            else:
                return self.send_json(HTTPStatus.NOT_FOUND)
        except BAD_REQUEST_ERRORS:
            return self.send_json(HTTPStatus.BAD_REQUEST)
        return self.send_json(HTTPStatus.NO_CONTENT)

    def send_json(self, status, document=None):
        self.send_response(status)
        self.send_header("x-openrtb-version", "2.6")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if document is not None:
            self.wfile.write(json.dumps(document).encode())

    def log_message(self, *args):
        """Disable the access log, which would cost more than the bid."""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=0, help="by default, any free one")
    parser.add_argument("--state", type=Path, help="the file to resume from, and to save to")
    options = parser.parse_args()
    if options.state and options.state.exists():
        live = Live.load(options.state, Planner(), simulated_log(), refit=True)
    else:
        end = 1000 * (time.time() + FLIGHT_SECONDS)
        live = Live(Planner(), simulated_log(), BUDGET, protocol=make_protocol(auction="first"), end=end)

    stop = threading.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop.set())
    with Bidder(live, options.port) as bidder:
        threading.Thread(target=bidder.serve_forever, daemon=True).start()
        print(f"Bidding with a simulated click model at {bidder.url}/bid", flush=True)
        while not stop.wait(SAVE_INTERVAL_SECONDS):
            if options.state:
                live.save(options.state)
        bidder.shutdown()
    if options.state:
        live.save(options.state)


if __name__ == "__main__":
    main()
