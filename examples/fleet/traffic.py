"""The simulated campaign: its terms, its auctions, and their OpenRTB requests."""

from dataclasses import replace

import numpy as np

from rtbcore import Log, make_protocol
from rtbcore.data import feature_code

MINUTE = 60_000  # milliseconds
FLIGHT_MINUTES = 200
START = 1_700_000_040_000  # of the simulated flight, in milliseconds since 1970
END = START + FLIGHT_MINUTES * MINUTE
REQUEST_COUNT = 800
IMPS_PER_REQUEST = 6
AUCTION_COUNT = REQUEST_COUNT * IMPS_PER_REQUEST
BUDGET = 30_000  # ticks
TICKS_PER_CPM = 100
PROTOCOL = make_protocol(auction="first")
DOMAINS = [f"site{index}.example" for index in range(8)]
HEIGHT_BY_WIDTH = {300: 250, 728: 90}


def simulate_auctions(seed, start):
    """Return the log of a simulated flight from `start`, in milliseconds, and its OpenRTB requests.

    An imp's id is its row in the log.
    """
    rng = np.random.default_rng(seed)
    domain_indices = rng.integers(len(DOMAINS), size=REQUEST_COUNT).repeat(IMPS_PER_REQUEST)
    domains = np.take(DOMAINS, domain_indices).tolist()
    widths = rng.choice(list(HEIGHT_BY_WIDTH), AUCTION_COUNT)
    pctr = np.minimum(rng.lognormal(-6.5, 0.7, AUCTION_COUNT), 1)
    floors = rng.choice([0, 0, 20, 50], AUCTION_COUNT)
    prices = np.maximum(rng.lognormal(3.3 + 0.2 * domain_indices + 0.3 * (widths == 300), 0.4).astype(int), floors)
    times = np.sort(rng.integers(start, start + FLIGHT_MINUTES * MINUTE, REQUEST_COUNT)).repeat(IMPS_PER_REQUEST)
    log = Log.of(pctr, prices, rng.random(AUCTION_COUNT) < pctr, times)
    categories = {"domain": domains, "slotwidth": widths.tolist()}
    features = {name: np.array(list(map(feature_code, texts)), np.uint32) for name, texts in categories.items()}
    imps = [
        {
            "id": str(row),
            "banner": {"format": [{"w": width, "h": HEIGHT_BY_WIDTH[width]}]},
            "bidfloor": floors[row] / TICKS_PER_CPM,
            "ext": {"pctr": pctr[row]},
        }
        for row, width in enumerate(widths.tolist())
    ]
    requests = [
        {"id": str(row), "at": 1, "site": {"domain": domains[row]}, "imp": imps[row : row + IMPS_PER_REQUEST]}
        for row in range(0, AUCTION_COUNT, IMPS_PER_REQUEST)
    ]
    return replace(log, features=features, floor=floors.astype(log.price.dtype), scale=TICKS_PER_CPM), requests


def simulate_training_log():
    """Return the log of the simulated flight that ends at START."""
    return simulate_auctions(seed=0, start=START - FLIGHT_MINUTES * MINUTE)[0]
