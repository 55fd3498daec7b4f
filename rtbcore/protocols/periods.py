"""The time span, budget and CPC target that the delivery periods of an AuctionNet log specify."""

import numpy as np

from rtbcore.model.log import DeliveryPeriod, Log
from rtbcore.protocols.days import Span
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY


def find_period_span(log: Log, times: np.ndarray) -> Span:
    """Return the span of `times`, extended to whole days except where a split of `log` divides a period."""
    first = int(times[0])
    last = int(times[-1])
    periods = _find_periods(log)
    if not any(period.first_time < first <= period.last_time for period in periods):
        first -= first % DAY
    if not any(period.first_time <= last < period.last_time for period in periods):
        last += DAY - 1 - last % DAY
    return Span(first, last)


def get_advertiser_budget(log: Log) -> float | None:
    """Return the advertiser's money per period, or None if `log` has no budget or has several advertisers."""
    return _get_unique_amount(
        {budget for period in _find_advertiser_periods(log) for budget in period.budgets}, "budget", "`money=`"
    )


def get_advertiser_target(log: Log) -> float | None:
    """Return the advertiser's target cost per conversion, or None if `log` has none or has several advertisers."""
    return _get_unique_amount(
        {target for period in _find_advertiser_periods(log) for target in period.targets}, "target", "`max_cpc=`"
    )


def _find_periods(log: Log) -> list[DeliveryPeriod]:
    """Return the periods that overlap the rows of `log`. A slice's facts also list those of the whole log."""
    if log.time is None or len(log) == 0:
        return []
    advertisers = log.facts.advertisers
    return [
        period
        for period in log.facts.auctionnet
        if period.first_time <= log.time[-1] and log.time[0] <= period.last_time
        if not advertisers or period.advertiser in advertisers
    ]


def _find_advertiser_periods(log: Log) -> list[DeliveryPeriod]:
    return _find_periods(log) if len(log.facts.advertisers or ()) < 2 else []


def _get_unique_amount(amounts: set[float], description: str, option: str) -> float | None:
    if len(amounts) > 1:
        raise InputError(
            f"the advertiser's {description} varies from {min(amounts):g} to {max(amounts):g} in these rows, "
            f"and all flights have the same; give one with {option}, or take one period at a time"
        )
    return min(amounts, default=None)
