from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtbcore import Log, PriceModel, Requests, as_bid_log
from rtbcore.prices import distribution
from rtbcore.prices.ranges import PriceRanges, get_price_ranges
from rtbcore.prices.tree import LOCKSTEP_SIZE, MIN_INTERVAL_LOOKUP_ROWS, STOP
from tests.prices.markets import make_noisy_bids, make_slot_log
from tests.reference import SEEDS


def compute_anlp(model, log):
    return -np.log(model.compute_likelihood(Requests.of(log), get_price_ranges(log))).mean()


def fit_reference_distribution(parent, low, high, decays):
    """Compute the reference estimate one row at a time, with a dense kernel."""
    positions = np.append(0, -np.log(decays).cumsum())
    kernel = np.exp(-abs(positions[:, None] - positions))
    spikes = np.maximum(np.bincount(low[low == high], minlength=len(parent)) - distribution.SPIKE_DISCOUNT, 0)
    probabilities = parent
    for _ in range(distribution.MAX_ITERATIONS):
        rows = distribution.PARENT_ROWS * parent - spikes
        for first, last in zip(low, high, strict=True):
            rows[first : last + 1] += probabilities[first : last + 1] / probabilities[first : last + 1].sum()
        reweighted = parent * (kernel @ rows) / (kernel @ parent)
        previous, probabilities = (
            probabilities,
            (spikes + reweighted * rows.sum() / reweighted.sum()) / (len(low) + distribution.PARENT_ROWS),
        )
        if abs(probabilities - previous).sum() < distribution.CONVERGENCE_TOLERANCE:
            break
    return probabilities


@pytest.mark.parametrize("kind_count", [1, 2, 3], ids=["exact", "left-censored", "left- and right-censored"])
@settings(max_examples=4)
@given(seed=SEEDS, bins=st.integers(10, 30), rows=st.integers(20, 50))
def test_fit_distribution_random_rows_matches_reference(kind_count, seed, bins, rows):
    rng = np.random.default_rng(seed)
    bound, kind = rng.integers(bins, size=rows, dtype=np.int16), rng.integers(kind_count, size=rows)
    low, high = np.where(kind == 1, 0, bound), np.where(kind == 2, bins - 1, bound)
    parent, decays, counts = (
        rng.dirichlet(np.ones(bins)),
        rng.uniform(0.1, 0.9, bins - 1),
        np.zeros((1, 3, bins), "i4"),
    )
    distribution.count_rows(counts, np.zeros(rows, np.int32), low, high)
    fitted = distribution.fit_distribution(parent, counts[0], decays)
    np.testing.assert_allclose(fitted, fit_reference_distribution(parent, low, high, decays), rtol=1e-8)


def test_groups_mixed_features_matches_recursive_traversal():
    rows = 2 * LOCKSTEP_SIZE + 50
    model = PriceModel.fit(make_slot_log(floors=True))
    test = make_slot_log(1, rows=rows, floors=True)
    test = replace(test, features={**test.features, "slot": test.features["slot"] + np.arange(rows, dtype="u4") % 7})
    columns, tree = {**test.features, "pCTR": test.pctr, "Floor": test.floor}, model.tree.branches

    def walk(row, node=0):
        if tree.feature[node] == STOP:
            return node
        value = columns[model.features[tree.feature[node]]][row]
        branch_range = slice(*tree.offsets[node : node + 2])
        branches = dict(zip(tree.value[branch_range], tree.node[branch_range], strict=True))
        if tree.is_numeric[node]:
            value = max((lower_bound for lower_bound in branches if lower_bound <= value), default=min(branches))
        child = branches.get(value, tree.default_node[node])
        return node if child == STOP else walk(row, child)

    assert model.assign_groups(Requests.of(test)).tolist() == [walk(row) for row in range(rows)]


def test_interval_lookup_long_batch_matches_traversal():
    rng = np.random.default_rng(0)
    pctr = rng.uniform(0.001, 0.1, 20_000)
    tree = PriceModel.fit(Log.of(pctr, rng.poisson(1000 * pctr), np.zeros(len(pctr)))).tree
    starts = tree.branches.value
    values = np.concatenate(
        [pctr[:MIN_INTERVAL_LOOKUP_ROWS], starts, np.nextafter(starts, 0), [np.nan, -np.inf, np.inf]]
    )

    groups = tree.assign_nodes({"pCTR": values}, len(values))
    in_short_batches = [tree.assign_nodes({"pCTR": batch}, len(batch)) for batch in np.array_split(values, 3)]
    assert groups.tolist() == np.concatenate(in_short_batches).tolist()
    assert len(set(groups)) > 10


def test_fit_with_noise_feature_selects_only_informative_feature():
    train, test = make_slot_log(), make_slot_log(1)
    model = PriceModel.fit(train)
    assert model.features == ("slot",)
    assert compute_anlp(model, test) < compute_anlp(PriceModel.fit(train, pooled=True), test) - 0.6


@pytest.mark.parametrize("auction", ["second", "first"])
def test_fit_on_bid_log_gives_calibrated_win_probabilities(auction):
    train, test = make_slot_log(rows=60_000), make_slot_log(1)
    model = PriceModel.fit(as_bid_log(train, make_noisy_bids(train), auction))
    bids = make_noisy_bids(test, seed=1)
    probabilities, won = model.win_chance(Requests.of(test), bids), bids >= test.price
    best = PriceModel.fit(train).win_chance(Requests.of(test), bids)
    assert probabilities.mean() == pytest.approx(won.mean(), abs=0.015)
    assert np.mean((probabilities - won) ** 2) < 1.05 * np.mean((best - won) ** 2)


@pytest.mark.parametrize("floors", [False, True])
def test_likelihood_over_all_prices_sums_to_one(floors):
    log = make_slot_log(rows=5000, floors=floors)
    model, prices = PriceModel.fit(log), np.arange(200_000)
    for row in range(4):
        requests = Requests.of(log[np.full(len(prices), row)])
        assert model.compute_likelihood(requests, PriceRanges(prices, prices)).sum() == pytest.approx(1, abs=1e-3)


def test_fit_with_distinct_floors_keeps_spike_at_floor():
    train, test = make_slot_log(floors=True, unit=1000), make_slot_log(1, floors=True, unit=1000)
    jitter = np.random.default_rng(0).integers(1000, size=len(train))
    train, test = (
        replace(log, floor=log.floor + jitter, price=np.maximum(log.price, log.floor + jitter)) for log in (train, test)
    )
    model, requests = PriceModel.fit(train), Requests.of(test)
    at_floor = model.compute_likelihood(requests, PriceRanges(test.floor, test.floor))
    assert at_floor.mean() == pytest.approx((test.price == test.floor).mean(), abs=0.01)
    assert not model.win_chance(requests, test.floor - 1).any()


def test_fit_in_finer_unit_gives_same_win_probabilities():
    test = Requests.of(make_slot_log(1, rows=2000))
    coarse, fine = (PriceModel.fit(make_slot_log(unit=unit)).win_chance(test, 45 * unit - 1) for unit in (1, 10**6))
    assert abs(coarse - fine).mean() < 0.02


def test_win_chance_unseen_or_missing_value_uses_root_distribution():
    log = make_slot_log()
    model, pctr = PriceModel.fit(log), log.pctr[:1]
    for features in ({"slot": np.uint32([777])}, {}):
        assert model.win_chance(Requests(pctr, features), 40)[0] == pytest.approx((log.price <= 40).mean(), abs=0.01)


@pytest.mark.parametrize("price", [[0] * 50, [7], [2**55, 1] * 40, [5] * 99 + [10**12]])
def test_fit_on_degenerate_log_gives_finite_anlp(price):
    log = Log.of(np.full(len(price), 0.01), price, np.zeros(len(price), int))
    assert np.isfinite(compute_anlp(PriceModel.fit(log), log))


def test_fit_on_published_logs_meets_anlp_bound(real_data):
    from rtbcore.data import load_campaign

    directory = real_data / "features"
    for max_anlp, data in (
        (4.36, {"train": directory / "2997.train.csv.gz", "test": directory / "2997.test.csv.gz"}),
        (3.60, {"log": directory / "season2.csv.gz"}),
    ):
        campaign = load_campaign(**data, features=True)
        assert compute_anlp(PriceModel.fit(campaign.train), campaign.test) < max_anlp
