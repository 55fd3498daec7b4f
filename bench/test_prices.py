"""The speed of shading, and the time and memory of fitting a price model."""

import time

import numpy as np
import pytest

from bench.processes import run_python
from bench.timing import Baseline, TimedResult
from bidders import Planner
from rtbcore import Live, Log, PriceModel, Requests, Rules, make_protocol
from rtbcore.data import load_campaign
from rtbcore.prices.shading import Shading

pytestmark = pytest.mark.long

MAX_PRICE = 300
CATEGORY_SIZES = [3, 4, 6, 10, 24, 35, 50, 100, 370, 1000, 3000, 10_000, 50_000, 200_000, 7, 12]
QUANTITY_COUNT = 4  # with the categories, 20 features
ARGMAX_ROWS = 1024  # per batch, so that NumPy's surplus table fits in the CPU cache
FIT_SCRIPT = """
import sys, time
from bench.test_prices import PriceModel, make_featured_log
PriceModel.fit(make_featured_log(2000))
log = make_featured_log(int(sys.argv[1]))
start = time.process_time()
model = PriceModel.fit(log)
print(time.process_time() - start, *model.features)
"""


def make_featured_log(rows):
    """Return a synthetic log of `rows` rows. Half of its features affect the price; category frequencies are skewed."""
    rng = np.random.default_rng(0)
    log_price = rng.normal(4, 0.4, rows)
    features = {}
    for index, size in enumerate(CATEGORY_SIZES):
        codes = (size * rng.random(rows) ** 3).astype(np.uint32)
        features[f"category{index}"] = codes + 1
        if index % 2 == 0:
            log_price += rng.normal(0, 0.2, size)[codes]
    for index in range(QUANTITY_COUNT):
        features[f"quantity{index}"] = rng.standard_normal(rows, np.float32)
        if index % 2 == 0:
            log_price += 0.15 * features[f"quantity{index}"]
    price = np.exp(log_price).clip(1, MAX_PRICE).astype(np.uint16)
    pctr = rng.lognormal(-7, 0.8, rows).astype(np.float32)
    return Log(pctr, price, np.zeros(rows, np.uint8), features=features)


def test_shading_is_faster_than_numpy_argmax(compare_speed, full_size):
    """Time shading with each request's group and valuation, and the tables, precomputed for both candidates."""
    log = make_featured_log(300_000 if full_size else 5000)
    model = PriceModel.fit(log)
    shading = Shading(model, Rules(first_price=True, cap=MAX_PRICE))
    groups = model.assign_groups(Requests.of(log))
    valuation = log.pctr.astype(np.float64) / 1e-5
    prices = np.arange(MAX_PRICE + 1)
    win_probability = np.ascontiguousarray(model.cdf[:, model.bins.find_bin(prices + 1)])

    def shade_with_numpy():
        bids = np.empty(len(log))
        for start in range(0, len(log), ARGMAX_ROWS):
            rows = slice(start, start + ARGMAX_ROWS)
            bids[rows] = ((valuation[rows, None] - prices) * win_probability[groups[rows]]).argmax(axis=1)
        return bids

    ours, numpy_result = compare_speed(
        "shading 300,000 requests",
        lambda: shading.shade_grouped_bids(groups, valuation, None),
        Baseline("NumPy's argmax", shade_with_numpy, speedup=20),
        rounds=5,
    )
    assert np.array_equal(ours, numpy_result)


def test_price_model_fit_is_faster_than_lightgbm(compare_speed, full_size):
    """Time our fit on one core against LightGBM on all cores. LightGBM gets the category codes as numbers."""
    lightgbm = pytest.importorskip("lightgbm")
    log = make_featured_log(3_000_000 if full_size else 3000)
    table = np.column_stack([column.astype(np.float32) for column in log.features.values()])
    log_price = np.log(log.price)
    PriceModel.fit(log[:3000])  # Load the compiled code before timing.
    model, _ = compare_speed(
        "fitting a price model, 3M rows of 20 features",
        lambda: PriceModel.fit(log),
        Baseline("LightGBM", lambda: lightgbm.LGBMRegressor(verbose=-1).fit(table, log_price), speedup=1),
        clock=time.perf_counter,
        rounds=1,
    )
    assert "category14" in model.features  # few values, which lie far apart in price


@pytest.mark.slow
def test_price_model_fit_scales_linearly(compare_speed, memory_limit, full_size):
    """Check that four times the rows, up to the fit's sample limit, take at most 1.5 times as long per row."""

    def time_fit(row_count):
        """Fit on `row_count` rows in a subprocess, whose peak memory includes generating the log."""
        run = run_python(FIT_SCRIPT, row_count)
        seconds, *features = run.out.split()
        assert features
        return TimedResult(run.peak, float(seconds))

    row_count = 500_000 if full_size else 8000
    quarter = Baseline("on a quarter of them", lambda: time_fit(row_count // 4), at_most=7, goal=6)
    compare_speed("the fit on 500,000 rows", lambda: time_fit(row_count), quarter, rounds=1)
    if full_size:
        memory_limit("the fit's peak memory on 3M rows", time_fit(3_000_000).result, at_most=2e9)


def test_live_shading_with_scalars_is_faster_than_with_arrays(compare_speed, full_size):
    """Time `bid` and `observe` per request with scalars, against the same calls with arrays of one element."""
    campaign = load_campaign("2997")
    train = campaign.train[:20_000]
    test = campaign.test[: 10_000 if full_size else 200]
    slots = test.features["simulated_slot"].tolist()
    requests = list(zip(test.pctr.tolist(), slots, test.price.tolist(), strict=True))

    def time_per_request(convert):
        live = Live(Planner(), train, test.cost // 8, len(test), make_protocol(auction="first"))
        start = time.process_time()
        for pctr, slot, price in requests:
            live.observe(live.bid(convert(pctr), features={"simulated_slot": slot}) >= price)
        return TimedResult(live.totals, (time.process_time() - start) / len(requests))

    ours, arrays = compare_speed(
        "Live.bid and observe, shaded",
        lambda: time_per_request(float),
        Baseline("arrays of one", lambda: time_per_request(np.atleast_1d), speedup=3),
        rounds=2,
    )
    assert ours.cost == arrays.cost > 0
