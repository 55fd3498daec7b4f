"""The units of a log: prices as integer ticks, and pCTRs as probabilities.

A scale is the number of ticks in one unit of the log's own prices, and is a power of ten.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rtbcore.data.logs.options import PCTR, Reading
from rtbcore.data.tables.schema import validate_rows
from rtbcore.model.clicks import Calibration
from rtbcore.model.log import MAX_TICKS, Log, downcast_ticks, validate_tick_total

MAX_SCALE = 10**9  # further decimals are rounded, so that the sum of the prices fits 64 bits
IMPRESSIONS_PER_QUOTE = 1000  # of a CPM
FLOAT_ERROR = 4e-16  # relative, as in 0.07 * 100 or a saved 0.30000000000000004

# The words for each unit of a pCTR, by its value for a certain click.
PCTR_UNITS = {
    100: "%|per[ _]?cent(age)?|pct|perc",
    1000: "‰|per[ _]?mille",
    10_000: "bps?|basis[ _]?points?",
    10**6: "ppm|micros",
}
MODEL_ERROR = 2  # the factor by which pCTRs in the right unit may be off
# Predicted over actual clicks, above which the numbers cannot be probabilities. Poor models are off by up to ten.
MAX_CALIBRATION = 40
MAX_CALIBRATION_ABOVE_ONE = 3  # the same if some are above 1, so that only an outlier must be ruled out


def find_min_scale(amounts: np.ndarray) -> int:
    """Return the smallest power of ten that makes all `amounts` integers, or else `MAX_SCALE`."""
    scale = 1
    fractions = amounts[amounts != np.rint(amounts)] if amounts.dtype.kind == "f" else amounts[:0]
    while len(fractions) and scale < MAX_SCALE:
        scale *= 10
        scaled = fractions * scale
        fractions = fractions[np.abs(scaled - np.rint(scaled)) > FLOAT_ERROR * scaled]
    return scale


def find_tick_scale(columns: Iterable[np.ndarray], per_impression: bool) -> tuple[int, int]:
    """Return the scale at which all `columns` are integer ticks of a CPM quote, and the factor that converts them."""
    scale = max(map(find_min_scale, columns))
    if not per_impression:
        return scale, scale
    scale = max(scale // IMPRESSIONS_PER_QUOTE, 1)
    return scale, scale * IMPRESSIONS_PER_QUOTE


def to_ticks(amounts: np.ndarray, scale: int, factor: int) -> np.ndarray:
    """Return `amounts` times `factor`, rounded to ticks at `scale`."""
    if factor == 1 and amounts.dtype == np.uint16:
        return amounts
    validate_tick_total(float(amounts.sum()) * factor, scale)
    return downcast_ticks(np.rint(amounts * float(factor)))


def round_down_to_ticks(bids: np.ndarray, scale: int, factor: int) -> np.ndarray:
    """Return the `bids` of a log with every price, which do not affect its `scale`, as a replay would submit them."""
    if factor == 1 and bids.dtype == np.uint16:
        return bids
    highest = MAX_TICKS // MAX_SCALE * scale  # so that any finer scale fits
    return downcast_ticks(np.clip(bids * (factor * (1 + 2 * FLOAT_ERROR)), 0, highest))


def detect_per_cent(pctr: np.ndarray, click: np.ndarray | None, won: np.ndarray | None) -> bool:
    """Return whether only per cent makes `pctr` agree with `click` on the rows `won`. Otherwise none may exceed 1."""
    exceeds_one = pctr.max() > 1
    if click is not None:
        shown = pctr if won is None else pctr[won]
        clicks = int(np.count_nonzero(click))
        total = float(shown.sum(dtype=np.float64))
        as_probabilities = Calibration(float(np.minimum(shown, 1).sum()) if exceeds_one else total, clicks)
        max_ratio = MAX_CALIBRATION_ABOVE_ONE if exceeds_one else MAX_CALIBRATION
        is_implausible = as_probabilities.predicted > max_ratio * clicks and (
            as_probabilities.is_miscalibrated if exceeds_one else clicks > 0
        )
        if is_implausible and _is_pctr_sum_calibrated(total / 100, clicks):
            return True
    if exceeds_one:
        validate_rows(pctr > 1, f"the pCTR is '{pctr[np.argmax(pctr > 1)]:g}', but must be {PCTR.rule}")
    return False


def convert_per_cent(log: Log, reading: Reading, name: object) -> Log:
    """Return `log` with its pCTRs divided by 100, and say so. `name` identifies it."""
    log = replace(log, pctr=log.pctr / np.float32(100), facts=replace(log.facts, pctr_found_in_per_cent=True))
    reading.warn(
        f"{name}: the pCTRs are read as per cent, since they then predict {_sum_shown_pctrs(log):,.1f} clicks, "
        f"and there are {log.clicks:,}."
    )
    return log


def match_pctr_unit(log: Log, other: Log, reading: Reading, name: object) -> Log:
    """Return `log` in per cent if the `other` part of its campaign was, and its own clicks are too few to show that."""
    if other.facts.pctr_found_in_per_cent and not log.facts.pctr_found_in_per_cent and len(log.pctr):
        total = _sum_shown_pctrs(log)
        if _is_pctr_sum_calibrated(total / 100, log.clicks) and not _is_pctr_sum_calibrated(total, log.clicks):
            return convert_per_cent(log, reading, name)
    return log


def _sum_shown_pctrs(log: Log) -> float:
    return float((log.pctr if log.won is None else log.pctr[log.won.view(bool)]).sum(dtype=np.float64))


def _is_pctr_sum_calibrated(predicted: float, clicks: int) -> bool:
    return not Calibration(min(max(clicks, predicted / MODEL_ERROR), predicted * MODEL_ERROR), clicks).is_miscalibrated
