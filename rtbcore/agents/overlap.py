"""Rolling hashes of windows of training rows, which detect a test log that overlaps the training log.

Policy files store these hashes, so the hash function must not change.
"""

from collections.abc import Collection

import numpy as np

from rtbcore.model.log import Log
from rtbcore.utils.jit import jit

WINDOW_ROWS = 32  # long enough to make an accidental match negligible
WINDOW_COUNT = 16  # evenly spaced from the first training row to the last
MIN_DISTINCT_PCTRS = 8  # A window with fewer could occur in any log.
MULTIPLIER = 0x2545F491  # odd, with well-mixed bits
OUTGOING_MULTIPLIER = pow(MULTIPLIER, WINDOW_ROWS, 2**64)  # the coefficient of a row as it leaves the window
CHUNK_ROWS = 2**20  # bounds the memory use


def compute_row_hashes(train: Log) -> list[int]:
    """Return the hashes of up to `WINDOW_COUNT` windows of `train`, which a policy stores."""
    starts = np.unique(np.linspace(0, max(len(train) - WINDOW_ROWS, 0), WINDOW_COUNT).astype(int))
    windows = [train[start : start + WINDOW_ROWS] for start in starts]
    distinctive_windows = [window for window in windows if len(np.unique(window.pctr)) >= MIN_DISTINCT_PCTRS]
    return [int(window_hash) for window in distinctive_windows for window_hash in _hash_windows(window)]


def has_training_overlap(test: Log, training_hashes: Collection[int]) -> bool:
    """Return whether `test` contains a window whose hash is in `training_hashes`, a result of `compute_row_hashes`."""
    if not training_hashes:
        return False
    sorted_hashes = np.array(sorted(training_hashes), np.uint64)
    for start in range(0, len(test), CHUNK_ROWS):
        hashes = _hash_windows(test[start : start + CHUNK_ROWS + WINDOW_ROWS])
        nearest_hashes = sorted_hashes.take(np.searchsorted(sorted_hashes, hashes), mode="clip")
        if (nearest_hashes == hashes).any():
            return True
    return False


def _hash_windows(log: Log) -> np.ndarray:
    """Return the hash of each window of `WINDOW_ROWS` consecutive rows of `log`.

    The tick size and the value unit depend on the other split, so prices are excluded and values are hashed as money.
    """
    return _compute_rolling_hashes(log.values.astype(np.float32, copy=False).view(np.int32), log.click)


@jit()
def _compute_rolling_hashes(pctr_bits: np.ndarray, click: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(click), np.uint64)
    rolling_hash = np.uint64(0)
    for i in range(len(click)):
        rolling_hash = rolling_hash * np.uint64(MULTIPLIER) + np.uint64(pctr_bits[i] + click[i])
        if i >= WINDOW_ROWS:
            rolling_hash -= np.uint64(OUTGOING_MULTIPLIER) * np.uint64(
                pctr_bits[i - WINDOW_ROWS] + click[i - WINDOW_ROWS]
            )
        hashes[i] = rolling_hash
    return hashes[WINDOW_ROWS - 1 :]
