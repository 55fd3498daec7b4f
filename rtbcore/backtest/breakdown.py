"""Breakdown of a replay's totals by feature, day or hour."""

from __future__ import annotations

from datetime import tzinfo
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rtbcore.auction.rules import LOST
from rtbcore.backtest.trace import Trace
from rtbcore.data.datasets.synthetic import AD_SLOT_COUNT, SLOT_FEATURE
from rtbcore.model.bid_log import restore_logged_rows
from rtbcore.model.clicks import mask_unknown_clicks
from rtbcore.model.log import Log, Tags
from rtbcore.model.money import to_money
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import DAY, HOUR, to_local

if TYPE_CHECKING:
    import pandas as pd

TIME_UNITS = ("day", "hour")
MISSING_LABEL = "(missing)"
RARE_VALUES = "(rare values)"  # also any value whose label was not stored
QUANTILE_BIN_COUNT = 10  # a numeric feature with at most this many distinct values has one group per value


class Grouping(NamedTuple):
    """The assignment of auctions to groups."""

    labels: list[str]
    group_indices: np.ndarray  # indices into `labels`
    is_ordered: bool  # whether the labels are ordinal, as days are
    logged_group_indices: np.ndarray | None = None  # those of the logged bids, if they differ


def group_auctions(log: Log, by: str, zone: tzinfo) -> Grouping:
    """Group the auctions of `log` by `by` (case-insensitive): a feature, or "day" or "hour" in time zone `zone`."""
    name = _resolve_group_key(log, by)
    if name in TIME_UNITS and log.time is not None:
        local_times = to_local(log.time, zone) if log.facts.times_are_utc else log.time
        return _group_by_day(local_times) if name == "day" else _group_by_hour(local_times)
    if name == "advertiser" and log.advertiser is not None:
        assert log.facts.advertisers is not None
        labels = [advertiser or MISSING_LABEL for advertiser in log.facts.advertisers]
        return Grouping(labels, log.advertiser, is_ordered=False, logged_group_indices=log.logged_advertiser)

    feature = log.features[name]
    if isinstance(feature, Tags):
        raise InputError(
            f"{name} holds tags, and an auction may have several, so its spend would be counted more than once; "
            "break the result down by a single-valued feature"
        )
    if feature.dtype.kind == "f":
        return _group_by_quantile(feature)
    if name == SLOT_FEATURE and name not in log.facts.category_labels:  # synthetic codes are not hashed
        return _group_by_category(feature, {code: str(code) for code in range(1, AD_SLOT_COUNT + 1)})
    if name not in log.facts.category_labels:
        raise InputError(
            f"the log has only hashes of feature {name}, not its labels; "
            "import the campaign again with `force=True`, or replay its file with `log=FILE`"
        )
    label_by_code = log.facts.category_labels[name].decode()
    if name.lower() not in TIME_UNITS:
        return _group_by_category(feature, label_by_code)
    sorted_labels = sorted(label_by_code.items(), key=lambda value: (len(value[1]), value[1]))  # 9 sorts before 10
    return _group_by_category(feature, dict(sorted_labels))._replace(is_ordered=True)


def _resolve_group_key(log: Log, by: str) -> str:
    names = [*(TIME_UNITS if log.time is not None else ()), *log.features]
    if log.advertiser is not None:
        names.append("advertiser")
    if by in names:
        return by
    for name in names:
        if name.lower() == by.strip().lower():
            return name
    cause = "no times" if by.lower() in TIME_UNITS else f"no feature {by!r}"
    choices = f"choose from {', '.join(dict.fromkeys(names))}" if names else "no column is available for grouping"
    raise InputError(f"the test log has {cause}; {choices}")


def _group_by_day(local_times: np.ndarray) -> Grouping:
    days, group_indices = _factorize(local_times // DAY)
    return Grouping(days.astype("datetime64[D]").astype(str).tolist(), group_indices, is_ordered=True)


def _group_by_hour(local_times: np.ndarray) -> Grouping:
    time_of_day = local_times % DAY
    if len(time_of_day) > 1 and not time_of_day.any():
        raise InputError("the log has only dates, so it cannot be grouped by hour; add a column named time or hour")
    return Grouping([f"{hour:02}:00" for hour in range(DAY // HOUR)], time_of_day // HOUR, is_ordered=True)


def _group_by_category(codes: np.ndarray, label_by_code: dict[int, str]) -> Grouping:
    import pandas as pd

    label_by_code = {0: MISSING_LABEL} | label_by_code
    group_indices = pd.Index(np.array(list(label_by_code), np.uint32)).get_indexer(pd.Index(codes))
    group_indices[group_indices < 0] = len(label_by_code)
    return Grouping([*label_by_code.values(), RARE_VALUES], group_indices, is_ordered=False)


def _group_by_quantile(quantities: np.ndarray) -> Grouping:
    """Group `quantities` into quantile bins, each labeled with its minimum and maximum."""
    values, group_indices = _factorize(quantities)  # NaN sorts last
    values = values[~np.isnan(values)]
    counts = np.bincount(group_indices)[: len(values)]
    first_indices = np.arange(len(values))  # index in `values` of each bin's minimum
    if len(values) > QUANTILE_BIN_COUNT:
        rows_below = np.cumsum(counts) - counts
        first_indices = np.unique(rows_below * QUANTILE_BIN_COUNT // counts.sum(), return_index=True)[1]
    starts = np.append(first_indices, len(values))
    labels = [
        str(low) if low == high else f"{low!s} to {high!s}"
        for low, high in zip(values[first_indices], values[starts[1:] - 1], strict=True)
    ]
    return Grouping([*labels, MISSING_LABEL], starts.searchsorted(group_indices, side="right") - 1, is_ordered=True)


def _factorize(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted distinct values of `column`, and each row's index into them."""
    values = np.unique(column)
    return values, values.searchsorted(column)


def compute_breakdown(trace: Trace, groups: Grouping, top: int | None) -> pd.DataFrame:
    """Return a row of metrics of `trace` for each non-empty group of `groups`. See `Result.by` for `top`."""
    import pandas as pd

    if top is not None and top < 1:
        raise InputError(f"`top=` must be a row count of at least 1, not {top}")
    sums = _sum_by_group(trace, groups)
    sums = sums[(sums["auctions"] > 0) | (sums.get("logged_value", 0) > 0)]
    if not groups.is_ordered:
        sums = _aggregate_tail(sums, top)

    def divide(numerator: pd.Series, denominator: pd.Series) -> pd.Series:
        return numerator / np.where(denominator > 0, denominator, np.nan)

    spend = to_money(sums["cost"], trace.log.scale)
    known_spend = to_money(sums["cost_of_known_clicks"], trace.log.scale)
    clicks = mask_unknown_clicks(sums["clicks"], trace.log.facts.has_clicks)
    columns = {
        "source": trace.source,
        "group": sums["group"],
        "auctions": sums["auctions"],
        "impressions": sums["impressions"],
        "win_rate": divide(sums["impressions"], sums["auctions"]),
        "spend": spend,
        "share_of_spend": spend / (spend.sum() or np.nan),
        "value": sums["value"],
        "cpc": divide(spend, sums["value"]),
        "clicks": clicks,
        "ecpc": divide(known_spend, clicks),
    }
    if trace.log.value is not None:
        columns |= {"cpc": np.nan, "expected_roas": divide(sums["value"], spend)}
    if "revenue" in sums:
        columns |= {"revenue": sums["revenue"], "roas": divide(sums["revenue"], known_spend)}
    if trace.log.is_bid_log:
        columns |= {
            "logged_spend": to_money(sums["logged_cost"], trace.log.scale),
            "logged_value": sums["logged_value"],
        }
    return pd.DataFrame(columns).reset_index(drop=True)


def _sum_by_group(trace: Trace, groups: Grouping) -> pd.DataFrame:
    """Return the additive metrics of `trace` for each of `groups`, with costs in ticks."""
    import pandas as pd

    log = trace.log
    won = np.flatnonzero(trace.paid != LOST)
    win_groups = groups.group_indices[won]
    paid = trace.paid[won]

    def sum_wins(weights: np.ndarray) -> np.ndarray:
        return np.bincount(win_groups, weights, minlength=len(groups.labels))

    sums = pd.DataFrame(
        {
            "group": groups.labels,
            "auctions": np.bincount(groups.group_indices, minlength=len(groups.labels)),
            "impressions": np.bincount(win_groups, minlength=len(groups.labels)),
            "cost": sum_wins(paid),
            "value": sum_wins(log.values[won]),
            "clicks": sum_wins(log.click[won]).astype(np.int64),
            "cost_of_known_clicks": sum_wins(paid if log.won is None else paid * log.won[won]),
        }
    )
    if log.won is not None:
        indices = groups.group_indices if groups.logged_group_indices is None else groups.logged_group_indices
        sums["logged_cost"] = np.bincount(indices, log.compute_logged_costs(), len(groups.labels))
        sums["logged_value"] = np.bincount(indices, restore_logged_rows(log).values * log.won, len(groups.labels))
    return sums if log.revenue is None else sums.assign(revenue=sum_wins(log.revenue[won]))


def _aggregate_tail(sums: pd.DataFrame, top: int | None) -> pd.DataFrame:
    """Return the `top` labeled rows of `sums` by descending spend, then one row that sums all others."""
    import pandas as pd

    labeled = sums[sums["group"] != RARE_VALUES].sort_values(
        ["cost", "auctions", "group"], ascending=[False, False, True]
    )
    head = labeled[:top]
    tail = sums.drop(head.index)
    if len(tail) <= 1:
        return pd.concat([head, tail])
    tail_sums = {name: [tail[name].sum()] for name in tail if name != "group"}
    return pd.concat([head, pd.DataFrame({"group": ["(others)"], **tail_sums})], ignore_index=True)
