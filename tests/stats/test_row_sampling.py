import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rtbcore import Log, PriceModel, Requests
from rtbcore.prices.model import MAX_FIT_ROWS
from rtbcore.stats.row_sampling import sample_column, sample_row_indices


@given(row_count=st.integers(0, 1000) | st.integers(0, 150_000_000), max_count=st.integers(1, 200))
@example(row_count=0, max_count=100)
@example(row_count=100, max_count=100)
@example(row_count=101, max_count=100)
@example(row_count=200, max_count=100)
@example(row_count=201, max_count=100)
@example(row_count=150_000_000, max_count=100)
def test_row_indices_are_increasing_and_within_both_limits(row_count, max_count):
    indices = sample_row_indices(row_count, max_count)
    assert (np.diff(indices, prepend=-1, append=row_count) > 0).all()
    assert len(indices) == row_count if row_count <= max_count else max_count / 2 < len(indices) <= max_count


def test_row_indices_match_pinned_values():
    """Saved policies' bids depend on them. The first SplitMix64 output for seed 0 is 0.8833 × 2**64."""
    assert sample_row_indices(4000, 4).tolist() == [883, 1431, 2026, 3970]


@pytest.mark.parametrize("period", [2, 3, 4, 6, 12])
def test_sample_does_not_alias_with_periodic_column(period):
    sample = sample_column(np.arange(240_000) % period, 20_000)
    assert np.bincount(sample) / len(sample) == pytest.approx(np.full(period, 1 / period), abs=0.01)


def test_price_model_of_long_log_learns_both_alternating_slots():
    slot = np.arange(MAX_FIT_ROWS + 2, dtype=np.uint32) % 2
    price = np.where(slot, 200, 20).astype(np.uint16)
    pctr = np.full(len(slot), 0.01, np.float32)
    log = Log(pctr, price, np.zeros(len(slot), np.uint8), features={"slot": slot + 1})
    win_probabilities = PriceModel.fit(log).win_chance(Requests.of(log[:2]), bids=100)
    assert win_probabilities == pytest.approx([1, 0], abs=0.01)
