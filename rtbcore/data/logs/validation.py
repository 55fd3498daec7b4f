"""The invariants of an auction log, each a function on finished columns. docs/data.md lists them."""

import math
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from rtbcore.data.tables.schema import NULL_VALUES, BadRowsError, format_names, normalize_name, to_snake_case
from rtbcore.model.log import Log
from rtbcore.stats.row_sampling import sample_row_indices
from rtbcore.utils.errors import InputError

# The most traded codes of ISO 4217. They only find the column; any two values in it are two currencies.
CURRENCY_CODE = re.compile(
    "USD|EUR|JPY|GBP|CNY|RMB|AUD|CAD|CHF|HKD|SGD|SEK|KRW|NOK|NZD|INR|MXN|TWD|ZAR|BRL|DKK|PLN|THB|ILS|IDR|CZK|AED|TRY|"
    "HUF|CLP|SAR|PHP|MYR|COP|RUB|RON|PEN|ARS|VND|UAH|EGP|NGN",
    re.IGNORECASE,
)
CURRENCY_COLUMN_NAME = re.compile(r"((?<!con)currency|(^|_)(cur|ccy))(_?(code|iso|name|symbol))*$")
MAX_PAID_SHARE_IN_OTHER_UNIT = 0.0011  # of the bid: a thousandth, and rounding
MIN_WINS_FOR_UNIT = 10
MIN_OUTLIER_FACTOR = 10  # over the next lower price
MIN_OUTLIER_COST_SHARE = 0.1
MAX_OUTLIER_ROW_SHARE = 0.05
MIN_ROWS_FOR_TOTAL = 6  # among fewer, one price may be the sum of the others by chance
MIN_REPEAT_ROWS = 10  # consecutive, and most of them distinct
MIN_REPEAT_SHARE = 0.1  # of the log, for a run that neither has distinct times nor starts a file
REPEAT_PROBES = 32
REPEAT_SAMPLE_ROWS = 4096
MAX_REPEAT_CANDIDATES = 200
MIN_SORTED_VALUES = 20
SORT_SAMPLE_ROWS = 2000
MARKET_PRICE_NAME = re.compile(
    r"(clear(ing|ed)?|settle(d|ment)?|second|paid|charged?|auction)(price|cpm)|(price|cpm)paid|(win|market)cpm"
)
RATIO_TOLERANCE = 0.05  # by which a cost in another unit, or with a fee, may deviate from proportion through rounding
MIN_PAID_SHARE = 0.05  # of a bid; a smaller amount is a fee, or is in another unit
MAX_REQUEST_GAP_MS = 60_000  # between the rows of one request; an id that recurs later has been reused
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_duplicate_ids(ids: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the indices of the rows that duplicate an earlier row with the same id in `ids`; 0 means missing.

    Raises:
        BadRowsError: Rows with one id differ in one of `columns`.
    """
    sorted_ids = np.sort(ids)
    repeated_ids = np.unique(sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]])
    repeated_ids = repeated_ids[repeated_ids != 0]
    if not len(repeated_ids):
        return np.empty(0, np.int64)
    rows = np.flatnonzero(repeated_ids.take(repeated_ids.searchsorted(ids), mode="clip") == ids)
    _, first_indices, group = np.unique(ids[rows], return_index=True, return_inverse=True)
    originals = rows[first_indices[group]]
    differs = ~_compare_rows(columns, rows, originals)
    if differs.any():
        raise BadRowsError(
            rows[differs],
            f"the id is that of an earlier row with other values, as in {np.count_nonzero(differs):,} rows. A log "
            "needs one row for each auction and advertiser: merge the rows of an event feed, name another column with "
            '`columns={"id": NAME}`, or ignore the ids with `columns={"id": ""}`',
        )
    return rows[rows != originals]


def number_shared_requests(ids: np.ndarray, advertisers: np.ndarray, times: np.ndarray | None) -> np.ndarray | None:
    """Return `Log.request` for rows with the hashed `ids`, where 0 is missing, or None if `advertisers` share none."""
    sorted_ids = np.sort(ids)
    continues = (sorted_ids[1:] == sorted_ids[:-1]) & (sorted_ids[1:] != 0)
    if not continues.any():
        return None
    order = np.argsort(ids) if times is None else np.lexsort((times, ids))
    if times is not None:
        continues &= np.diff(times[order]) <= MAX_REQUEST_GAP_MS
    numbers = np.append(True, ~continues).cumsum(dtype=np.uint32)
    is_shared = np.zeros(int(numbers[-1]) + 1, bool)
    is_shared[numbers[1:][continues & (np.diff(advertisers[order]) != 0)]] = True
    requests = np.empty_like(numbers)
    requests[order] = numbers * is_shared[numbers]
    return requests if is_shared.any() else None


def find_duplicate_run(
    columns: Sequence[np.ndarray], times: np.ndarray | None, file_starts: Sequence[int]
) -> tuple[int, int] | None:
    """Return the first rows of two equal runs of rows in `columns`, or None if the log does not repeat itself.

    The runs that start a file, follow a step back in `times`, or pass one of a few evenly spaced rows are searched for.
    """
    row_count = len(columns[0])
    last_start = row_count - MIN_REPEAT_ROWS
    if last_start < MIN_REPEAT_ROWS:
        return None
    probes = [*file_starts, *np.linspace(0, last_start, REPEAT_PROBES, dtype=int)]
    if times is not None:
        probes += (np.flatnonzero(times[1:] < times[:-1])[:REPEAT_PROBES] + 1).tolist()
    window = np.arange(MIN_REPEAT_ROWS)
    starts = np.unique([probe for probe in probes if probe <= last_start])
    probe_hashes = _hash_rows(columns, starts[:, None] + window)
    is_varied = np.count_nonzero(np.diff(np.sort(probe_hashes)), axis=1) >= MIN_REPEAT_ROWS / 2
    starts, probe_hashes = starts[is_varied], probe_hashes[is_varied]

    # A filter on 16 bits of the most varied column rules out nearly all rows, and then each row of the window does.
    key = max(columns, key=lambda column: len(np.unique(column[:256])))
    key = key.view(np.uint16)[:: key.itemsize // 2] if key.itemsize > 1 else key.view(np.uint8)
    candidates = None
    for offset in window:
        is_probed = np.zeros(2**16, bool)
        is_probed[key[starts + offset]] = True
        candidates = (
            np.flatnonzero(is_probed.take(key[: last_start + 1]))
            if candidates is None
            else candidates[is_probed.take(key[candidates + offset])]
        )
    assert candidates is not None
    start_by_hash = dict(zip(_combine_hashes(probe_hashes.T)[::-1].tolist(), starts[::-1].tolist(), strict=True))
    hashes = _combine_hashes([_hash_rows(columns, candidates + offset) for offset in window])
    is_match = np.isin(hashes, np.array(list(start_by_hash), np.uint64))
    for row, row_hash in zip(
        candidates[is_match][:MAX_REPEAT_CANDIDATES].tolist(), hashes[is_match].tolist(), strict=False
    ):
        first, second = sorted((start_by_hash[row_hash], row))
        if second - first < MIN_REPEAT_ROWS:
            continue
        if second not in file_starts:  # A probe may be anywhere within the run.
            step = 1
            while step:  # galloping search
                earlier = np.arange(first - step, first)
                if step <= first and _compare_rows(columns, earlier, earlier + second - first).all():
                    first, second, step = first - step, second - step, 2 * step
                else:
                    step //= 2
        if (times is not None and np.ptp(times[first + window]) > 0) or second in file_starts:
            return first, second
        length = max(math.ceil(MIN_REPEAT_SHARE * row_count), MIN_REPEAT_ROWS)
        rows = first + sample_row_indices(min(length, row_count - second), 100 * MIN_REPEAT_ROWS)
        if second + length <= row_count and _compare_rows(columns, rows, rows + second - first).all():
            return first, second
    return None


def find_simultaneous_duplicates(columns: Sequence[np.ndarray], times: np.ndarray) -> tuple[int, int] | None:
    """Return two rows that are equal in `times` and `columns`, if a substantial share of rows has such a copy."""
    rows = np.arange(len(times))
    if len(times) > REPEAT_SAMPLE_ROWS:  # Sampling by time keeps the copies together.
        rows = np.flatnonzero(times.view(np.uint64) * HASH_MULTIPLIER < 2**64 // len(times) * REPEAT_SAMPLE_ROWS)
    if len(rows) > 4 * len(np.unique(times[rows])):  # With times this coarse, equal rows may be different auctions.
        return None
    hashes = _hash_rows(columns, rows)
    order = np.argsort(hashes, kind="stable")
    repeats = np.flatnonzero(np.diff(hashes[order]) == 0)
    values = _hash_rows([column for column in columns if column is not times], rows[order[repeats]])
    is_explained_by_time = 2 * len(repeats) >= len(rows) - len(np.unique(times[rows]))
    if len(np.unique(values)) >= MIN_REPEAT_ROWS and len(repeats) >= len(rows) / 20 and is_explained_by_time:
        return int(rows[order[repeats[0]]]), int(rows[order[repeats[0] + 1]])
    return None


def is_currency_column(name: str, sample: Sequence[str]) -> bool:
    """Return whether the column `name` with the first cells `sample` states a currency."""
    has_codes = any(sample) and all(map(CURRENCY_CODE.fullmatch, filter(None, sample)))
    return has_codes or CURRENCY_COLUMN_NAME.search(to_snake_case(name)) is not None


def validate_one_currency(currencies: Mapping[str, Collection[str]]) -> None:
    """Raise `InputError` unless the `currencies` of each column, in upper case, are all the same."""
    nulls = set(map(str.upper, NULL_VALUES))
    # A value with a digit is an amount, as in "Revenue (Advertiser Currency)".
    columns = [
        {value for value in column if re.fullmatch(r"\D*[^\d\s-]", value)} - nulls for column in currencies.values()
    ]
    codes = {value for column in columns for value in column if re.fullmatch(r"[A-Z]{3}", value)}
    symbols = {value for column in columns for value in column if len(value) == 1}
    if len(values := max(codes, symbols, *columns, key=len)) > 1:  # Only one notation is comparable across columns.
        raise InputError(
            f"the log has several currencies ({format_names(values)}) in {format_names(currencies)}; convert its money "
            "to one, or divide the log. If that column is not the currency of the prices, say so with `drop=[NAME]`"
        )


def validate_money_unit(names: Sequence[str], is_in_micros: bool) -> None:
    """Raise `InputError` if one of the header `names` of money says micros, and the caller does not."""
    in_micros = [name for name in names if re.search(r"(^|_)micros?(_|$)", to_snake_case(name))]
    if in_micros and not is_in_micros:
        raise InputError(
            f"{in_micros[0]!r} seems to be in micros; read its money with `micros=True`, and add "
            "`per_impression=True` "
            "if that is for one impression and not for a thousand"
        )


def has_unit_mismatch(bids: np.ndarray, paid: np.ndarray) -> bool:
    """Return whether no win `paid` a plausible share of its bid in `bids`, so that the two are in different units."""
    is_priced = (paid > 0) & (bids > 0)
    is_implausible = paid <= MAX_PAID_SHARE_IN_OTHER_UNIT * bids
    return bool(np.count_nonzero(is_priced) >= MIN_WINS_FOR_UNIT and (is_implausible | ~is_priced).all())


def validate_no_outlier_price(prices: np.ndarray) -> None:
    """Raise `BadRowsError` for `prices` that would set the budget alone: a sentinel, or a row of totals."""
    highest = float(prices.max())
    if len(prices) < MIN_ROWS_FOR_TOTAL or highest <= 2 * prices[:1000].min():
        return
    # Unless the log is long, a total is not far above the other prices.
    factor = MIN_OUTLIER_FACTOR if len(prices) > 100 else 2
    is_outlier = prices > prices.dtype.type(highest / factor)
    count = np.count_nonzero(is_outlier)
    if count > max(MAX_OUTLIER_ROW_SHARE * len(prices), 1):
        return
    outliers, others = prices[is_outlier], np.maximum(prices[~is_outlier], 0)
    cost, other_cost = outliers.sum(dtype=np.float64), others.sum(dtype=np.float64)
    if count == 1 and math.isclose(cost, other_cost, rel_tol=1e-3):  # A spreadsheet sums before it rounds.
        cause = "which is the sum of the others, so it seems to be a row of totals; delete that row"
    elif (
        0 < MIN_OUTLIER_FACTOR * float(others.max()) < outliers.min()
        and cost >= MIN_OUTLIER_COST_SHARE * (cost + other_cost)
        and count <= MAX_OUTLIER_ROW_SHARE * len(prices)
    ):
        cause = (
            f"far above all others, and such rows make {cost / (cost + other_cost):.0%} of the cost. It seems to be a "
            f"placeholder; correct it, or skip such rows with `max_bad_rows={count}`"
        )
    else:
        return
    raise BadRowsError(np.flatnonzero(is_outlier), f"the price is {outliers[0]:,.10g}, {cause}")


def validate_single_impressions(name: str, counts: np.ndarray) -> None:
    """Raise `InputError` if the column `name` has `counts` of impressions above 1."""
    if (counts > 1).any():
        raise InputError(
            f"the column {name!r} has counts such as {counts[counts > 1][0]:,.0f}, so the rows "
            "seem to be totals of many "
            "impressions. Export a log with a row for each auction. If this is one, and the column is a feature, "
            f'say so with `keep=["{name}"]` or `drop=["{name}"]`'
        )


def validate_click_counts(counts: np.ndarray) -> None:
    """Raise `InputError` if most clicked rows have several clicks, as totals do and single impressions do not."""
    repeated = np.count_nonzero(counts > 1)
    if repeated > 2 and 2 * repeated > np.count_nonzero(counts > 0):
        raise InputError(
            "most clicked rows have several clicks, so the rows seem to be totals of many impressions; export a log "
            "with a row for each auction"
        )


def validate_price_is_not_bid(prices: np.ndarray, name: str, amounts: np.ndarray) -> None:
    """Raise `InputError` if the `amounts` of the column `name` may be the market price, and `prices` the bids."""
    is_known = (amounts > 0) & (prices > 0)
    if not is_known.any():
        return
    prices = prices[is_known]
    ratio = amounts[is_known] / prices
    is_proportional = np.ptp(ratio) <= RATIO_TOLERANCE * ratio.max()
    is_never_exceeded = ratio.max() <= 1 and ratio.mean() >= MIN_PAID_SHARE  # as a bid is under second price
    if not is_proportional and (
        MARKET_PRICE_NAME.fullmatch(normalize_name(name)) or np.ptp(prices) == 0 or is_never_exceeded
    ):
        raise InputError(
            f"'price' and {name!r} could both be the market price, and the first may be your bid; "
            f'choose with `columns={{"price": "{name}"}}` or `columns={{"price": "price"}}`'
        )


def validate_predictions(log: Log) -> None:
    """Raise `InputError` if the pCTR or the value of `log` is its outcome, as a report's column of CTRs is."""
    if log.value is not None and log.value.any() and not log.value.all():
        is_only_on_clicks = log.facts.has_clicks and not log.value[log.click == 0].any()
        if is_only_on_clicks or (log.revenue is not None and np.array_equal(log.value > 0, log.revenue > 0)):
            raise InputError(
                "the value is above 0 only where there was a click or revenue, so it is the outcome and no prediction; "
                'name the money earned with `columns={"revenue": NAME}`, and the money expected as the value'
            )
    if len(log.pctr) and log.pctr[:1000].min() == 0:
        shown = slice(None) if log.won is None else log.won.view(bool)
        if np.array_equal(log.pctr[shown] > 0, log.click[shown]) and 0 < log.clicks < len(log.click[shown]):
            raise InputError(
                "the pCTR is above 0 on every click and 0 on every other row, so it is the outcome and no prediction; "
                'name the predictions with `columns={"pctr": NAME}`, or import the log with `columns={"pctr": ""}` '
                "and run `rtb ctr`"
            )


def validate_not_sorted(log: Log, name: str) -> None:
    """Raise `InputError` if `log` is sorted by click, price or pCTR, so that its parts would not be alike."""
    rows = sample_row_indices(len(log), SORT_SAMPLE_ROWS)
    if log.time is not None and 2 * len(np.unique(log.time[rows])) > len(rows):  # Its times have set the order.
        return
    for label, values in (
        ("price", log.price[rows]),
        ("pCTR", log.pctr[rows] if len(log.pctr) else log.pctr),
        ("click", log.click),
    ):
        if label == "click":  # Clicks are too rare for a sample.
            ends = (values[:MIN_SORTED_VALUES], values[-MIN_SORTED_VALUES:])
            is_sorted = {int(end.sum()) for end in ends} == {0, MIN_SORTED_VALUES} and np.count_nonzero(
                np.diff(values)
            ) == 1
        else:
            steps = np.diff(values.astype(np.float64))
            falls, rises = sorted((np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)))
            halves = (
                [np.quantile(half, (0.1, 0.9)) for half in np.array_split(values, 2)]
                if rises >= MIN_SORTED_VALUES
                else []
            )
            is_sorted = (
                bool(halves) and falls <= rises / 10 and (halves[0][1] <= halves[1][0] or halves[1][1] <= halves[0][0])
            )
        if is_sorted:
            raise InputError(
                f"{name}: its rows are sorted by {label}, so a training and a test part of them would not be alike; "
                "put them in the order in which they happened, add a time column, or shuffle them"
            )


def _compare_rows(columns: Sequence[np.ndarray], rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    return _hash_rows(columns, rows) == _hash_rows(columns, other_rows)


def _hash_rows(columns: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
    return _combine_hashes([column[rows].view(f"u{column.itemsize}") for column in columns])


def _combine_hashes(parts: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    hashes = np.zeros(parts[0].shape, np.uint64)
    for part in parts:
        hashes = (hashes ^ part) * HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes
