import itertools

import numpy as np
import pytest

from rtbcore.prices.ranges import select_branchless

MAX_VALUES = {np.uint16: 2**16 - 1, np.int32: 2**31 - 1, np.int64: 2**62}  # by tick dtype


@pytest.mark.parametrize(("first_type", "second_type"), list(itertools.product(MAX_VALUES, repeat=2)))
def test_select_branchless_mixed_dtypes_matches_np_where(first_type, second_type):
    flags = np.array([0, 0, 0, 0, 1, 1, 1, 1], np.uint8)
    first = np.array([0, 0, MAX_VALUES[first_type], MAX_VALUES[first_type]] * 2, first_type)
    second = np.array([0, MAX_VALUES[second_type]] * 4, second_type)
    assert np.array_equal(select_branchless(flags, first, second), np.where(flags, first, second))
    assert np.array_equal(select_branchless(flags, 0, second), np.where(flags, 0, second))
