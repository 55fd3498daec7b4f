"""Conversion of AuctionNet's rows to a log, following its offline evaluation."""

import zlib

import numpy as np

from rtbcore.data.logs.options import ADVERTISER, CLICK, TIME
from rtbcore.data.logs.schema import BUDGET, CONVERSION_PROBABILITY, PERIOD, STEP, TARGET
from rtbcore.data.tables.schema import Batch
from rtbcore.model.log import DeliveryPeriod
from rtbcore.model.market_day import STEP_MILLISECONDS, STEPS_PER_DAY


class AuctionNetAdapter:
    """Adds timestamps and sampled conversions to each batch of one log, and records its delivery periods."""

    def __init__(self) -> None:
        self._periods: dict[tuple[str, int], DeliveryPeriod] = {}  # by advertiser and number
        # One generator per period, so that its conversions do not depend on which other rows are read.
        self._generators: dict[tuple[str, int], np.random.Generator] = {}

    def adapt(self, batch: Batch) -> Batch:
        """Return `batch` with the columns of a log. Period 0 is the first day of 1970."""
        columns = batch.columns
        numbers, budgets, targets = (
            columns.pop(column.key, np.zeros(batch.row_count)) for column in (PERIOD, BUDGET, TARGET)
        )
        numbers = numbers.astype(np.int64)
        times = columns[TIME.key] = (
            numbers * STEPS_PER_DAY + columns.pop(STEP.key).astype(np.int64)
        ) * STEP_MILLISECONDS
        advertisers = columns.get(ADVERTISER.key)
        draws = np.empty(batch.row_count)
        for advertiser in [""] if advertisers is None else advertisers.names:
            advertiser_rows = np.arange(batch.row_count) if advertisers is None else advertisers.find_rows(advertiser)
            for number in np.unique(numbers[advertiser_rows]).tolist():
                rows = advertiser_rows[numbers[advertiser_rows] == number]
                key = (advertiser, number)
                if key not in self._periods:
                    self._periods[key] = DeliveryPeriod(*key, int(times[rows[0]]), int(times[rows[0]]), (), ())
                    self._generators[key] = np.random.default_rng([zlib.crc32(advertiser.encode()), number])
                period = self._periods[key]
                self._periods[key] = period._replace(
                    first_time=int(times[rows].min(initial=period.first_time)),
                    last_time=int(times[rows].max(initial=period.last_time)),
                    budgets=_find_range(np.append(period.budgets, budgets[rows])),
                    targets=_find_range(np.append(period.targets, targets[rows])),
                )
                draws[rows] = self._generators[key].random(len(rows))
        if CONVERSION_PROBABILITY.key in columns:  # Otherwise the caller has named a click column.
            columns[CLICK.key] = (draws < columns.pop(CONVERSION_PROBABILITY.key)).view(np.int8)
        return batch

    def get_periods(self) -> tuple[DeliveryPeriod, ...]:
        """Return the periods of all batches so far."""
        return tuple(sorted(self._periods.values()))


def _find_range(amounts: np.ndarray) -> tuple[float, ...]:
    """Return the minimum and the maximum of `amounts`, or the only one. An empty cell was read as 0, and is ignored."""
    amounts = amounts[amounts > 0]
    return tuple(sorted({float(amounts.min()), float(amounts.max())})) if len(amounts) else ()
