"""Bidding on expected revenue instead of the pCTR.

The kernel and the agents handle one valuation: a number from 0 to 1 in the column `pctr`. A log with a `value` column
is therefore replayed with `value / value_unit` in that column, and results are multiplied back. The value unit depends
only on the training log and is proportional to its values, so bids are invariant to the currency.
"""

from dataclasses import replace

import numpy as np

from rtbcore.model.log import Campaign, Log, Summary
from rtbcore.utils.caching import cache_on_instance
from rtbcore.utils.errors import InputError

VALUE_UNIT_FACTOR = 1024  # value unit / maximum training value; covers any test log in the same currency
DEFAULT_VALUE_UNIT = 2.0**30  # without a training log; exceeds the value of an impression in any currency


def has_unnormalized_values(split: Log | Summary | None) -> bool:
    """Return whether `split` has a `value` column that is not yet normalized into `pctr`."""
    return isinstance(split, Log) and split.value is not None and split.facts.value_unit is None


@cache_on_instance  # so that each replay gets the same logs, with their price models
def normalize_campaign_values(campaign: Campaign) -> Campaign:
    """Return `campaign` with the normalized values of both splits in their `pctr` columns."""
    train = campaign.train
    if isinstance(train, Summary):
        raise InputError("a summary knows clicks and no values; a log with a value column needs training rows")
    unit = choose_value_unit(train)
    train = None if train is None else normalize_values(train, unit)
    return replace(campaign, train=train, test=normalize_values(campaign.test, unit))


def choose_value_unit(train: Log | None) -> float:
    """Return the money that corresponds to a pCTR of 1, from the values of `train`."""
    max_value = 0.0 if train is None else float(_require_values(train).max(initial=0))
    return VALUE_UNIT_FACTOR * max_value or DEFAULT_VALUE_UNIT


def normalize_values(log: Log, unit: float) -> Log:
    """Return `log` with `value / unit` in its `pctr` column. `unit` is in money."""
    values = _require_values(log)
    if (max_value := values.max(initial=0)) > unit:
        raise InputError(
            f"the test log has a value of {max_value:g}, and all training values are at least "
            f"{VALUE_UNIT_FACTOR:,} times smaller; give both in the same unit of money"
        )
    return replace(log, pctr=(values / unit).astype(np.float32), facts=replace(log.facts, value_unit=unit))


def _require_values(log: Log) -> np.ndarray:
    if log.value is None:
        raise InputError("only one of the training and the test log has a value column")
    return log.value
