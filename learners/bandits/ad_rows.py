"""Builds an `AdReport` from the rows of a report or a log, so that each impression is counted once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from learners.bandits import ad_breakdowns, ad_cells
from learners.bandits.ad_breakdowns import MAX_LABELS, combine_codes, count_distinct, is_id, splits_ads
from learners.bandits.ad_cells import NOT_APPLICABLE, encode_labels, find_missing, match_cells, match_column
from learners.bandits.ad_files import AD, BY, CLICK, COST, IMPRESSIONS, NAME, OTHER
from learners.bandits.ad_report import AdReport, Counts
from learners.bandits.ad_totals import find_total_rows
from rtbcore.data.tables.categories import Categories
from rtbcore.data.tables.numbers import to_numpy
from rtbcore.data.tables.schema import (
    MAX_SHOWN_CHARACTERS,
    Batch,
    Column,
    Notes,
    format_names,
    normalize_name,
    to_snake_case,
)
from rtbcore.utils.errors import InputError

FILE = "file"  # the breakdown of a report whose files are its periods or segments
TIME_HEADER = re.compile(r"(^|_)(date|day|week|month|hour|dt|ts|(date)?time|timestamp|at)_?$|^(date|day|hour)_")
ID_HEADER = re.compile(r"(^|_)(u?id|user)_?$")
ACTION_HEADER = re.compile("|".join(CLICK.patterns))
ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d\d|\d{13,}000")  # A spreadsheet keeps at most 15 digits of a number.
MIN_DESIGN_EFFECT = 1.1  # smaller estimates are mostly sampling error


@dataclass
class _Rows:
    """The rows of all files. `select` keeps the arrays aligned."""

    batches: Sequence[Batch]
    indices: np.ndarray  # into the concatenated `batches`
    ads: Categories
    amounts: np.ndarray  # the impressions, the actions and perhaps the cost, each by row

    def select(self, mask: np.ndarray) -> _Rows:
        """Return the rows in the Boolean `mask`."""
        if mask.all():
            return self
        rows = np.flatnonzero(mask)
        return _Rows(self.batches, self.indices[rows], self.ads.take(rows), self.amounts[:, rows])

    def get_headers(self, prefix: str) -> list[str]:
        """Return the headers of the columns whose keys start with `prefix`."""
        keys = dict.fromkeys(key for batch in self.batches for key in batch.columns)
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]

    def get_cells(self, key: str) -> pa.Array:
        """Return the column `key` as trimmed text, which is empty in a file that lacks it."""
        chunks = []
        for batch in self.batches:
            try:
                chunks.append(batch.columns[key].cast(pa.string()).fill_null(""))
            except (KeyError, pa.ArrowException):
                chunks.append(pa.repeat("", batch.row_count))
        return pc.utf8_trim_whitespace(pa.concat_arrays(chunks).take(self.indices))

    def get_file_codes(self) -> np.ndarray:
        """Return each row's file, as a code from 0."""
        codes: dict[str, int] = {}
        by_batch = [codes.setdefault(str(batch.source), len(codes)) for batch in self.batches]
        return np.repeat(by_batch, [batch.row_count for batch in self.batches])[self.indices]

    def locate(self, mask: np.ndarray) -> str:
        """Return the file and the line of the first row in the Boolean `mask`."""
        index = int(self.indices[mask.argmax()])
        for batch in self.batches:
            if index < batch.row_count:
                break
            index -= batch.row_count
        return f"{batch.source}: {batch.locate(index)}"

    def drop(self, mask: np.ndarray, reason: str, notes: Notes) -> _Rows:
        """Return the rows outside the Boolean `mask`, and tell `notes` the `reason` for the others."""
        if mask.all():
            raise InputError(f"{self.locate(mask)}: no row is left without those that are {reason}")
        if count := int(mask.sum()):
            notes.warn(f"Left out as {reason}: {self.locate(mask)}{f' and {count - 1:,} more' if count > 1 else ''}.")
        return self.select(~mask)


def build_report(batches: Sequence[Batch], metric: str, breakdowns: list[str] | None, notes: Notes) -> AdReport:
    """Return the report of `batches`, whose clicks have the header `metric`.

    Args:
        batches: The rows of reports, or of logs whose clicks are parsed.
        metric: The header of the click column.
        breakdowns: The headers of the breakdown columns, or None to detect them.
        notes: Is told what is left out.
    """
    is_log = IMPRESSIONS.key not in batches[0].columns
    if any((IMPRESSIONS.key in batch.columns) == is_log for batch in batches):
        raise InputError("only some files have a column of impressions; choose files of one kind with a glob")
    index_by_ad: dict[str, int] = {}
    ad_index = np.concatenate([batch.columns[AD.key].renumber(index_by_ad) for batch in batches]).astype(np.int32)
    rows = _Rows(
        batches, np.arange(len(ad_index)), Categories(list(index_by_ad), ad_index), np.ones((2, len(ad_index)))
    )
    names = _identify_ads(rows, notes)
    if is_log:
        rows.amounts[1] = np.concatenate([batch.columns[CLICK.key] for batch in batches])
    else:
        rows = _parse_counts(rows, metric, notes)
        rows = _drop_totals(rows, notes)
    for label in set(NOT_APPLICABLE) & set(rows.ads.names):
        position = rows.locate(rows.ads.indices == rows.ads.names.index(label))
        raise InputError(f"{position}: the ad is missing; name it, or delete the row if it holds totals")
    rows = _add_cost(rows, notes)

    def build(rows: _Rows, notes: Notes) -> AdReport:
        rows, columns, design_effect = (_stratify_log if is_log else _stratify_report)(rows, breakdowns, notes)
        stratum = combine_codes(np.zeros_like(rows.indices), columns.values())
        # Checked by ad, since a click may be counted a day after its impression.
        impressions, actions = (np.bincount(rows.ads.indices, values) for values in rows.amounts[:2])
        is_valid = (actions <= impressions)[rows.ads.indices]
        invalid = format_names(repr(rows.ads.names[index]) for index in np.flatnonzero(actions > impressions))
        rows = rows.drop(~is_valid, f"ads with more {metric} than impressions ({invalid})", notes)
        sums = (np.bincount(rows.ads.indices, values).round(6).tolist() for values in rows.amounts[:2])
        totals = {
            ad: Counts(int(impressions), int(actions) if actions.is_integer() else actions)
            for ad, impressions, actions in zip(rows.ads.names, *sums, strict=True)
        }
        stratum = stratum[is_valid]
        return AdReport(totals, rows.ads.indices, stratum, rows.amounts, metric, list(columns), design_effect, names)

    if BY.key not in batches[0].columns:
        return build(rows, notes)
    by = encode_labels(rows.get_cells(BY.key))
    has_impressions = np.bincount(by.indices, rows.amounts[0]) > 0
    rows.drop(~has_impressions[by.indices], "groups with no impression", notes)
    groups = {
        by.names[index]: build(rows.select(by.indices == index), notes) for index in np.flatnonzero(has_impressions)
    }
    return replace(build(rows, Notes(lambda text: None)), groups=groups)


def _identify_ads(rows: _Rows, notes: Notes) -> dict[str, str]:
    """Replace the missing and the rounded ids in `rows.ads` by names, and return the name of each other id."""
    headers = sorted(rows.get_headers(NAME), key=lambda header: not header.lower().endswith("name"))
    ids = rows.ads
    labels = pa.repeat("", len(ids))
    for header in reversed(headers):
        if not ID_HEADER.search(to_snake_case(header)):
            cells = rows.get_cells(NAME + header)
            labels = pc.if_else(pa.array(find_missing(cells)), labels, cells)
    names = encode_labels(labels)
    pair = combine_codes(ids.indices, [names.indices])
    last_rows = np.zeros(pair.max() + 1, int)
    last_rows[pair] = np.arange(len(pair))
    pairs = [(ids.names[ids.indices[row]], names.names[names.indices[row]]) for row in last_rows]

    rounded = {ad for ad in ids.names if ROUNDED_ID.fullmatch(ad)}
    if any(ad.isdecimal() and len(ad) > 15 and ad not in rounded for ad in ids.names):
        rounded = {ad for ad in rounded if not ad.isdecimal()}  # Exact ids may end in zeros too.
    if rounded and not any(names.names):
        raise InputError(
            f"a spreadsheet has rounded the ad ids, as in {min(rounded)!r}, so different ads may share one; "
            'export the report again, or name another column with `columns={"ad": NAME}`'
        )
    if rounded:
        notes.warn(f"A spreadsheet has rounded the ids, as in {min(rounded)!r}, so the ads' names tell them apart.")
    is_replaced = [bool(name) and (ad in rounded or ad in NOT_APPLICABLE) for ad, name in pairs]
    uses = Counter(name for (_, name), replaced in zip(pairs, is_replaced, strict=True) if replaced)
    keys = [
        ad if not replaced else f"{name} ({ad})" if uses[name] > 1 and ad in rounded else name
        for (ad, name), replaced in zip(pairs, is_replaced, strict=True)
    ]
    encoded = encode_labels(pa.array(keys, pa.string()))
    rows.ads = Categories(encoded.names, encoded.indices[pair])
    # A key that spans several names is a set of ads, or an ad that was renamed.
    name_counts = Counter(keys)
    return {
        ad: name
        for (ad, name), key in zip(pairs, keys, strict=True)
        if name and ad == key != name and (name_counts[key] == 1 or ad.isdecimal())
    }


def _parse_counts(rows: _Rows, metric: str, notes: Notes) -> _Rows:
    """Return the `rows` that have counts, with those in `amounts`. Only a `metric` other than clicks has fractions."""
    keys = (IMPRESSIONS.key, CLICK.key)
    impressions, actions = (to_numpy(pc.equal(rows.get_cells(key), "")) for key in keys)
    if actions.all():
        raise InputError(f"{rows.batches[0].source}: the column of clicks is empty")
    if (actions & ~impressions).any():  # as Meta's reports leave them
        notes.warn(f"An empty cell of {metric} counts as 0.")
    rows = rows.drop(impressions & actions, "rows with no counts", notes)  # a footer, a heading or a missing day

    columns = [rows.get_cells(key) for key in keys]
    # 9.000 is nine thousand, unless every count is written so: then they all have three decimals.
    if all(match_cells(cells[:1000], r"^\d+[.,]000$").all() for cells in columns):
        columns = [pc.replace_substring_regex(cells, r"[.,]000$", "") for cells in columns]
    for values, name, cells in zip(rows.amounts, (IMPRESSIONS.key, metric), columns, strict=True):
        is_whole = name == IMPRESSIONS.key or re.search("click|interaction", name.lower())
        values[:], is_invalid = ad_cells.parse_amounts(cells, Column(name, "integer" if is_whole else "number"))
        if is_invalid is not None:
            cell = cells[int(is_invalid.argmax())].as_py()[:MAX_SHOWN_CHARACTERS]
            rule = f"a {'whole ' if is_whole else ''}number from 0 to 1e15"
            raise InputError(f"{rows.locate(is_invalid)}: the {name} are {cell!r}, but must be {rule}")
    if (is_invalid := find_missing(columns[0]) & (rows.amounts[1] > 0)).any():
        raise InputError(f"{rows.locate(is_invalid)}: the row has clicks, but its impressions are missing")
    return rows


def _add_cost(rows: _Rows, notes: Notes) -> _Rows:
    """Return `rows` with their cost in `amounts`, if every file has a valid one in the same currency."""
    if not any(COST.key in batch.columns for batch in rows.batches):
        return rows
    cells = rows.get_cells(COST.key)
    cost, is_invalid = ad_cells.parse_amounts(cells, Column(COST.key, "number"))
    currencies = [rows.get_cells(OTHER + header) for header in rows.get_headers(OTHER) if "currency" in header.lower()]
    currencies.append(pc.replace_substring_regex(cells.unique(), r"[^\p{Sc}A-DF-Z]", ""))
    if is_invalid is not None:
        notes.warn(f"The cost is ignored, since it is not a number >= 0 in {rows.locate(is_invalid)}.")
    elif not all(COST.key in batch.columns for batch in rows.batches):
        notes.warn("The cost is ignored, since some files lack it.")
    elif any((~find_missing(one.unique())).sum() > 1 for one in currencies):
        notes.warn("The cost is ignored, since it is in several currencies.")
    else:
        return replace(rows, amounts=np.vstack([rows.amounts, cost]))
    return rows


def _classify_columns(rows: _Rows) -> tuple[dict[str, pa.Array], dict[str, pa.Array], dict[str, pa.Array]]:
    """Return the other columns of `rows` by header: the times, the labels, and the integers, which may be metrics."""
    times, labels, integers = {}, {}, {}
    for header in rows.get_headers(OTHER):
        if ACTION_HEADER.fullmatch(normalize_name(header)):
            continue
        cells = rows.get_cells(OTHER + header)
        name = to_snake_case(header)
        is_quantity = match_column(cells, ad_cells.QUANTITY)
        is_integer = is_quantity and not match_cells(cells[:1000], r"[.,%\p{Sc}]").any()
        if match_column(cells, ad_cells.TIME) or (TIME_HEADER.search(name) and _is_period(name, cells, is_quantity)):
            times[header] = cells
        elif ID_HEADER.search(name) or not (is_quantity or match_column(cells, r"^\d+:\d\d:\d\d$")):
            labels[header] = cells
        elif is_integer:
            integers[header] = cells
    return times, labels, integers


def _is_period(name: str, cells: pa.Array, is_quantity: bool) -> bool:
    """Return whether the column `name` tells when a row occurred, unlike a duration such as "Watch time"."""
    if not is_quantity:
        return not name.endswith("time") or name in ("time", "datetime")
    return "_" not in name.strip("_") or match_column(cells, r"^\d{8,}") or name.startswith(("day_", "hour_"))


def _encode(columns: dict[str, pa.Array]) -> dict[str, np.ndarray]:
    return {header: to_numpy(cells.dictionary_encode().indices) for header, cells in columns.items()}


def _drop_totals(rows: _Rows, notes: Notes) -> _Rows:
    times, labels, _ = _classify_columns(rows)
    columns = [encode_labels(cells) for cells in (*(times | labels).values(), rows.get_cells(BY.key))]
    columns = [column for column in columns if len(column.names) > 1]
    rows = rows.drop(find_total_rows(rows.ads, columns, rows.amounts), "totals", notes)
    # One sum under an unknown label is too little evidence, either way. Two ads may simply tie.
    is_last_ad = rows.ads.indices == rows.ads.indices[-1]
    is_sum = (2 * rows.amounts[:, -1] == rows.amounts.sum(axis=1)).all()
    if is_sum and is_last_ad.sum() == 1 and len(np.unique(rows.ads.indices[rows.amounts[1] > 0])) > 2:
        raise InputError(
            f"{rows.locate(is_last_ad)}: {rows.ads.names[rows.ads.indices[-1]][:MAX_SHOWN_CHARACTERS]!r} has the "
            "sums of all other rows; delete it if it holds totals, or move it up if it is an ad"
        )
    return rows


def _stratify_report(
    rows: _Rows, breakdowns: list[str] | None, notes: Notes
) -> tuple[_Rows, dict[str, np.ndarray], float]:
    """Return a report's `rows` without repeats, its `breakdowns` as codes by header, and its design effect of 1."""
    ad = rows.ads.indices
    times, labels, integer_cells = _classify_columns(rows)
    columns = {header: encode_labels(pc.utf8_lower(cells)).indices for header, cells in (times | labels).items()}
    integers = _encode(integer_cells)
    ids = {name for name in labels if is_id(ad, columns[name])}
    dimensions = {name: codes for name, codes in columns.items() if name not in ids}
    columns |= {name: integers[name] for name in ad_breakdowns.find_integer_key(ad, dimensions, integers, rows.amounts)}
    # A status may change between two exports of one row, so a column that splits no ad within a file is no key.
    file = rows.get_file_codes()
    ad_in_file = combine_codes(ad, [file])
    key_columns = [codes for name, codes in columns.items() if name not in labels or splits_ads(ad_in_file, codes)]
    by = encode_labels(rows.get_cells(BY.key)).indices
    key = combine_codes(ad, [by, *key_columns])
    is_repeat = _find_repeats(rows, key, combine_codes(key, columns.values()), file, has_time=bool(times))

    ad, file, is_kept = ad[~is_repeat], file[~is_repeat], ~is_repeat
    columns = {name: codes[is_kept] for name, codes in columns.items()}
    rows = rows.drop(is_repeat, "repeats of other rows", notes)
    if breakdowns is not None:
        return rows, {name: encode_labels(rows.get_cells(OTHER + name)).indices for name in breakdowns}, 1.0
    stratum = np.zeros_like(ad)
    selected = {}
    for name, codes in (*columns.items(), (FILE, file)):
        if codes is file and count_distinct(ad, stratum, file) == count_distinct(ad, stratum):
            continue
        refined = combine_codes(stratum, [codes])
        if refined.max() > stratum.max() and splits_ads(ad, codes) and name not in ids:
            stratum = refined
            selected[name] = codes
    return rows, selected, 1.0


def _find_repeats(rows: _Rows, key: np.ndarray, full_key: np.ndarray, file: np.ndarray, has_time: bool) -> np.ndarray:
    """Return the mask of the rows of a report that another export of the same rows supersedes.

    Exports overlap if most rows with one `key` have equal counts. Each `key` then keeps the row with the most
    impressions, since an export's last day may be partial. Rows that differ are a conflict if they have one `full_key`.
    """
    is_repeat = np.zeros(len(key), bool)
    if key.max() + 1 == len(key) or not (has_time or file.any()):
        return is_repeat
    order = np.lexsort((rows.amounts[1], rows.amounts[0], key))
    earlier, later = order[:-1], order[1:]
    collides = key[earlier] == key[later]
    earlier, later = earlier[collides], later[collides]
    is_equal = (rows.amounts[:2, earlier] == rows.amounts[:2, later]).all(axis=0)
    weight = rows.amounts[0, earlier] - 1  # Single impressions are often equal by chance.
    weight[weight < 0] = 0
    spans_files = file[earlier] != file[later]
    if 2 * weight[is_equal].sum() >= weight.sum() > 0:
        is_repeat[earlier[is_equal | spans_files]] = True
    elif has_time and weight.any():
        # Files that collide on most rows are segments, such as accounts. On few rows, they are overlapping periods.
        conflicts = spans_files & (full_key[earlier] == full_key[later])
        if 0 < 4 * conflicts.sum() < len(key):
            is_repeat[earlier[conflicts]] = True
            raise InputError(
                f"{rows.locate(is_repeat)}: another file has other counts for the same ad and time; "
                "delete the outdated rows, or add a column that tells the files apart"
            )
    return is_repeat


def _stratify_log(
    rows: _Rows, breakdowns: list[str] | None, notes: Notes
) -> tuple[_Rows, dict[str, np.ndarray], float]:
    """Return a log's `rows` without repeats, its `breakdowns` as codes by header, and its design effect."""
    times, label_cells, integer_cells = _classify_columns(rows)
    labels, integers = _encode(label_cells), _encode(integer_cells)
    is_click = rows.amounts[1] > 0
    ad = rows.ads.indices
    # A column with many values, clicked or not, may identify users or events. Integers that ads share are quantities.
    clusters = {
        name: _separate_rows(codes, find_missing((label_cells | integer_cells)[name]))
        for name, codes in (labels | integers).items()
        if count_distinct(codes[~is_click]) > MAX_LABELS and (name in labels or is_id(ad, codes))
    }
    is_repeat = _find_log_repeats(rows, times, clusters)
    if is_repeat.any():
        return _stratify_log(rows.drop(is_repeat, "repeats of a user or an event", notes), breakdowns, notes)

    days = {name: codes for name, cells in times.items() if (codes := ad_cells.parse_days(cells)) is not None}
    if breakdowns is None:
        small = {name: codes for name, codes in integers.items() if codes.max() < MAX_LABELS}
        periods = _encode({name: cells for name, cells in times.items() if name not in days})
        columns = days | periods | labels | small
        breakdowns = ad_breakdowns.select_log_breakdowns(ad, is_click, days | periods, labels | small)
    else:
        columns = _encode({name: rows.get_cells(OTHER + name) for name in breakdowns}) | days
    selected = {name: columns[name] for name in breakdowns}

    stratum = combine_codes(np.zeros_like(ad), selected.values())
    effects = {
        name: ad_breakdowns.compute_design_effect(ad, stratum, rows.amounts[1], codes)
        for name, codes in clusters.items()
        if name not in selected and count_distinct(codes) < len(codes)
    }
    if max(effects.values(), default=1) < MIN_DESIGN_EFFECT:
        return rows, selected, 1.0
    name = max(effects, key=effects.__getitem__)
    notes.warn(f"Rows with the same {name} are correlated, so {effects[name]:.1f} rows count as one in the estimates.")
    return rows, selected, effects[name]


def _separate_rows(codes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `codes` with a value of its own for each row in the Boolean `mask`."""
    return np.where(mask, codes.max() + mask.cumsum(), codes)


def _find_log_repeats(rows: _Rows, times: dict[str, pa.Array], clusters: dict[str, np.ndarray]) -> np.ndarray:
    """Return the mask of a log's rows that repeat a user or an event in `clusters`, or a row of an earlier file."""
    ad, click = rows.ads.indices, rows.amounts[1].astype(np.int32)

    def find_first_rows(key: np.ndarray) -> np.ndarray:
        return np.unique(key, return_index=True)[1][key]

    # If an id with several rows always has one outcome, and some have a click, then its rows are copies.
    for codes in clusters.values():
        key = combine_codes(ad, [codes])
        if key.max() + 1 == count_distinct(key, click) and count_distinct(key[click > 0]) < click.sum():
            return find_first_rows(key) != np.arange(len(key))
    file = rows.get_file_codes()
    if times and file.any():
        key = combine_codes(ad, [click, *_encode(times).values(), *clusters.values()])
        if count_distinct(key, file) > 0.9 * len(key) > MAX_LABELS:  # The times are fine enough to identify a row.
            is_repeat = file[find_first_rows(key)] != file
            coincidences = len(key) - count_distinct(key, file)
            return is_repeat & (is_repeat.sum() > 4 * coincidences + MAX_LABELS)
    return np.zeros(len(ad), bool)
