"""Matches a header, or a published layout that has none, to the columns of an auction log."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from rtbcore.data.logs import validation
from rtbcore.data.logs.options import (
    ADVERTISER,
    AUCTION_TYPE,
    BID,
    BID_ID,
    BID_LOG_COLUMNS,
    CLICK,
    CODES,
    COUNT,
    CURRENCY,
    DATE,
    FEATURE,
    HOUR,
    ID,
    MIN_BID_TO_WIN,
    MISSING_AMOUNT,
    MONEY,
    OTHER_PRICE,
    PCTR,
    PCTR_NAMES,
    PRICE,
    REVENUE,
    ROLES,
    TAGS,
    TIME,
    USER,
    WON,
    Reading,
    matches_column_name,
)
from rtbcore.data.logs.units import PCTR_UNITS
from rtbcore.data.tables.categories import Categories
from rtbcore.data.tables.dialect import CsvDialect
from rtbcore.data.tables.schema import (
    FLAG,
    Batch,
    Column,
    Header,
    Schema,
    describe_columns,
    find_column_indices,
    format_names,
    normalize_name,
    to_snake_case,
)
from rtbcore.utils.errors import InputError

MAX_FEATURES = 1000  # each is a file in the store, and is open while its campaign is

IPINYOU_RAW = (
    *("bidid", "timestamp", "logtype", "ipinyouid", "useragent", "IP", "region", "city", "adexchange", "domain"),
    *("url", "urlid", "slotid", "slotwidth", "slotheight", "slotvisibility", "slotformat", "slotprice", "creative"),
    *("bidprice", "payprice", "keypage", "advertiser", "usertag"),
)
IPINYOU_RAW_TEST = (*IPINYOU_RAW, "click", "nconversion")
IPINYOU_PREPARED = ("click", "weekday", "hour", *IPINYOU_RAW)  # as the make-ipinyou-data scripts write it
IPINYOU_LAYOUTS = (IPINYOU_RAW, IPINYOU_RAW_TEST, IPINYOU_PREPARED, (*IPINYOU_PREPARED, "nclick", "nconversion"))
IPINYOU_TIME_FEATURES = ("weekday", "hour")  # derived from the times where a layout lacks them
YZX_ROW = re.compile(r"\S+[ \t]+\S+([ \t]+\d+:1)+\s*")  # click, price, and the indices of the features that are 1
YZX_NAMES = ("click", "price", "index")

# AuctionNet counts periods and steps where other logs have a time. Its conversions are drawn from the probability.
PERIOD = Column("period", "number", ("deliveryperiodindex",), "a number between 0 and 1e6", high=1e6)
STEP = PERIOD._replace(name="time step", patterns=("timestepindex",))
BUDGET = MONEY._replace(name="budget", patterns=("budget",), default=0)
TARGET = MONEY._replace(name="target", patterns=("cpaconstraint",), default=0)
CONVERSION_PROBABILITY = PCTR._replace(name="conversion probability", patterns=("pvalue",), high=1)

# These are searched for in snake-case names. A small log cannot show by its data that a column is an outcome.
OUTCOME_WORDS = re.compile(
    r"price|cost|spend|revenue|paid|conver(sion|ted)|timestamp|(^|_)(n|is)?(click(s|ed)?|clk|conv|won|win|cpm|bid)(_|$)"
)
MONEY_WORDS = re.compile(r"price|cost|spen[dt]|paid|charge|clearing|(^|_)(e?cpm|amount)(_|$)")
NOT_PAID_WORDS = re.compile(r"floor|reserve|slot|budget|(?<!winning_)(?<!second_)(?<!other_)(?<!competing_)bid")
TAG_WORDS = re.compile(r"tags|(^|_|user)tag(_|$)|segments|keywords|interests|categories")
# These match whole normalized names.
ROW_LABEL = re.compile(
    r"(auction|bid|row|request|req|imp|impression|event)?id|index(level\d+)?|row|unnamed\d*|logtype|label"
)
COUNT_NAME = re.compile(
    r"(n|num|noof|numberof|total|sum)?(impressions|imps|imprs?|auctions)|(impression|imp|auction)s?(count|cnt|total|sum|served|won)"
)
VAGUE_COUNT_NAME = re.compile(r"n|count|cnt|views|shows|requests|wins")  # a count only beside "clicks", in the plural
EVENT_TIME_NAME = re.compile(r"(bid|request|req|auction|impression|imp|log|event)(time|timestamp|ts|datetime)(utc|ms)?")
DATE_CELL = re.compile(r"\d{4}-\d\d-\d\d.*|1\d{9}(\d{3})*(\.\d+)?")
DATE_KEY = re.compile(r"dt|ds|day|(event|log|partition|impression)_(date|day)")


class LogSchema(Schema):
    """The schema of one auction log, read as `reading` says.

    Attributes:
        may_have_losses: Whether its header allows lost bids, so that a price or a click may be empty.
        derives_time_features: Whether it is a raw iPinYou log, whose weekday and hour come from its times.
    """

    columns = (*ROLES.values(), DATE, STEP, CONVERSION_PROBABILITY)
    has_separate_clicks = False  # whether a raw iPinYou log's clicks are joined to it

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading.columns, reading, reading.max_bad_rows)
        self.reading = reading
        self.may_have_losses = False
        self.derives_time_features = False

    def adjust_dialect(self, dialect: CsvDialect | None, head: list[str]) -> CsvDialect | None:
        for index, line in enumerate(head):
            if YZX_ROW.fullmatch(line):
                return CsvDialect("\t", index, YZX_NAMES, has_header=True, is_quoted=False, rewrite=_rewrite_yzx)
            cells = line.split("\t")
            names = next((names for names in IPINYOU_LAYOUTS if len(names) == len(cells)), None)
            if names and re.fullmatch(r"20\d{15}", cells[names.index("timestamp")]):
                header = tuple(head[index - 1].rstrip().split("\t")) if index else ()
                if (
                    dialect
                    and dialect.has_header
                    and header[: len(IPINYOU_PREPARED)] != IPINYOU_PREPARED
                    and not _is_ipinyou(dialect.first_cells)
                ):
                    break  # It has a header of its own.
                first_row = min(index, dialect.skipped_line_count) if dialect else index
                return CsvDialect("\t", first_row, names, has_header=True, is_quoted=False)
        return dialect

    def extend_keys(self, keys: dict[str, str]) -> dict[str, str]:
        """Add a "date" if `keys` spell one in another way: year=2024/month=1/day=31, or dt=2024-01-31."""
        values = {to_snake_case(name): value for name, value in keys.items()}
        if not keys or "date" in values or TIME.key in self.given:
            return keys
        year, month, day = (values.get(unit, "") for unit in ("year", "month", "day"))
        spellings = [f"{year}-{month:0>2}-{day:0>2}", *(values[name] for name in values if DATE_KEY.fullmatch(name))]
        dates = [spelling for spelling in spellings if re.fullmatch(r"20\d\d-?[01]\d-?[0-3]\d", spelling)]
        return keys | {"date": dates[0]} if dates else keys

    def get_error_hint(self, column: Column) -> str:
        if column.key not in ROLES:
            return "rename the columns"
        remedy = super().get_error_hint(column)
        if column.key == PCTR.key:
            return f"{remedy}, or store the log with `rtb data import` and then run `rtb ctr NAME`"
        if column.key == PRICE.key:
            return f"{remedy}. A log with no prices cannot be replayed, but serves `rtb data import` and `rtb ctr`"
        return remedy

    def select_columns(self, header: Header) -> dict[Column, int]:
        names = header.names
        reading = self.reading
        is_auctionnet = {"pvalue", "leastwinningcost"} <= set(map(normalize_name, names))
        roles = self._match_positions(header) if header.is_positional else self._match_names(header, is_auctionnet)
        has_every_price = _is_ipinyou(names) or is_auctionnet or self.given.get(WON.key) == ""
        self.may_have_losses = WON in roles or (BID in roles and not has_every_price)
        reports_outcomes = WON in roles or (BID in roles and MIN_BID_TO_WIN in roles)
        self._validate_roles(header, roles, reports_outcomes, is_auctionnet)

        features: dict[Column, int] = {}
        if not is_auctionnet:  # Its other columns are outcomes of the logged bids.
            features, withheld = self._select_features(header, roles)
            hours = [index for index in self.find_candidates(names, HOUR) if index not in roles.values()]
            if hours and (TIME in roles or DATE in roles) and not _is_ipinyou(names):
                roles[HOUR] = hours[0]  # It stays a feature too.
        elif reading.drop or reading.keep:
            raise InputError("AuctionNet's logs have no features for `drop=` or `keep=`")
        else:
            withheld = []
        used = {*roles.values(), *features.values()}
        ignored = [name for index, name in enumerate(names) if index not in used and name not in withheld]
        feature_names = [column.name.partition(":")[2] for column in features]
        reading.inform(
            describe_columns(names, roles, features=feature_names, ignored=() if _is_ipinyou(names) else ignored)
        )
        if withheld and not _is_ipinyou(names):
            reading.warn(
                f"Not kept as features, since they may be known only after the bid: {format_names(withheld)}. "
                "`keep=[NAME]` keeps one."
            )

        columns = {}
        for column, index in roles.items():
            if column in (PRICE, CLICK) and self.may_have_losses:
                column = column._replace(low=MISSING_AMOUNT, default=MISSING_AMOUNT)
            elif column == CLICK and header.is_positional:  # With no header, a count is more likely another column.
                column = FLAG._replace(name=CLICK.name)
            elif column == BID and not (reports_outcomes or self.given.get(BID.key)):
                column = column._replace(is_lenient=True)  # It may hold the ids of bids.
            elif column == PCTR and (unit := _find_pctr_unit(names[index]) or reading.pctr_unit) > 1:
                column = column._replace(
                    name=f"pCTR in 1/{unit}", rule=f"a number between 0 and {unit:,}", high=unit, percent=unit
                )
            columns[column] = index
        return columns | features | ({} if header.is_positional else self._select_checked_columns(header, roles))

    def transform(self, batch: Batch) -> Batch:
        columns = batch.columns
        for key in list(columns):
            if key.startswith(f"{PCTR.key} in 1/"):
                columns[PCTR.key] = columns.pop(key) / np.float32(key.partition("/")[2])
            elif key.startswith(COUNT):
                validation.validate_single_impressions(key.removeprefix(COUNT), columns.pop(key))
            elif key in (ADVERTISER.key, AUCTION_TYPE.key) or key.startswith(CURRENCY):
                columns[key] = Categories.encode(columns[key], lambda name: re.sub(r"[.,]0$", "", name.strip()))
            elif key in (TIME.key, DATE.key) and not self.reading.time_format:
                from rtbcore.data.tables.timestamps import preparse_times

                columns[key] = preparse_times(columns[key])
        if any(key.startswith((FEATURE, TAGS, CODES, USER.key, ID.key)) for key in columns):
            from rtbcore.data.logs.features import (
                encode_text_columns,
            )  # It loads compiled code, which most logs don't need.

            if self.derives_time_features and TIME.key in columns and batch.row_count:
                self._add_time_features(columns)
            encode_text_columns(columns)
        return batch

    def _add_time_features(self, columns: dict[str, pa.Array]) -> None:
        from rtbcore.data.tables.timestamps import parse_times
        from rtbcore.utils.time_zones import HOUR as MILLISECONDS_PER_HOUR

        columns[TIME.key] = parse_times(columns[TIME.key]).milliseconds
        days, hours = np.divmod(columns[TIME.key] // MILLISECONDS_PER_HOUR, 24)
        weekdays = (days + 4) % 7  # 1970 began on a Thursday, and make-ipinyou-data counts from Sunday as 0.
        for name, values in zip(IPINYOU_TIME_FEATURES, (weekdays, hours), strict=True):
            if self.reading.features and not matches_column_name(name, self.reading.drop):
                columns[CODES + name] = pa.array(values)

    def _match_positions(self, header: Header) -> dict[Column, int]:
        """Match the caller's positions, or else the three columns of a theta file."""
        positions = {key: name for key, name in self.given.items() if name}
        if not all(map(str.isdecimal, positions.values())) or (
            not positions and (self.reading.advertiser is not None or self.reading.drop or self.reading.keep)
        ):
            raise InputError(
                "`columns=`, `advertiser=`, `drop=` and `keep=` need a header, and this file has "
                "none. Add one, or give "
                'the positions of click, price and pctr, counted from 1, as in `columns={"click": 1}`'
            )
        if not positions:
            filled = [name for index, name in enumerate(header.names) if any(header.get_sample(index))]
            if len(filled) != 3:
                raise InputError(
                    f"expected 3 values (click, price, pCTR) but found {len(filled)}; any other file needs a header, "
                    'or the positions of its columns, counted from 1, as in `columns={"click": 1}`'
                )
            positions = {
                key: name for key, name in zip(("click", "price", "pctr"), filled, strict=True) if key not in self.given
            }
        for key, position in positions.items():
            if position not in header.names:
                raise InputError(
                    f"the {key} cannot be column {position}: the columns are numbered from 1 to {len(header.names)}"
                )
        for column, is_required in ((CLICK, True), (PRICE, WON.key not in positions), (PCTR, self.reading.needs_pctr)):
            if is_required and column.key not in positions | dict(self.given):
                raise InputError(
                    f"the file has no header, so give the position of the {column.name} too: "
                    f'`columns={{"{column.key}": POSITION}}`'
                )
        return {ROLES[key]: int(position) - 1 for key, position in positions.items()}

    def _match_names(self, header: Header, is_auctionnet: bool) -> dict[Column, int]:
        names = header.names
        patterns = {column: column.patterns for column in ROLES.values() if column != ID}
        patterns[PCTR] += (rf"({PCTR_NAMES})(in)?({'|'.join(PCTR_UNITS.values())})",)
        if self.find_candidates(names, WON):  # These decide a bid log's result, so two candidates are an error.
            patterns |= {column: ("|".join(column.patterns),) for column in (BID, AUCTION_TYPE)}
        if self.given.get(PRICE.key):
            patterns[BID] += ("price",)  # OpenRTB's name for a bid
        if TIME.key not in self.given:
            patterns[DATE] = DATE.patterns
        if is_auctionnet:
            patterns |= {PRICE: ("leastwinningcost",), PCTR: CONVERSION_PROBABILITY.patterns, CLICK: ()}
            patterns |= {column: column.patterns for column in (PERIOD, STEP, BUDGET, TARGET)}
        variants = {column._replace(patterns=own): column for column, own in patterns.items()}
        roles = {variants[column]: index for column, index in self.match_columns(names, variants, [STEP]).items()}

        if is_auctionnet and CLICK not in roles:  # Its conversionAction is 0 wherever the logged ad was not shown.
            roles[CONVERSION_PROBABILITY] = find_column_indices(names, "pValue")[0]
        if not (TIME in roles or TIME.key in self.given):
            for index in (index for index, name in enumerate(names) if EVENT_TIME_NAME.fullmatch(normalize_name(name))):
                if (
                    index not in roles.values()
                    and (sample := header.get_sample(index))
                    and all(map(DATE_CELL.fullmatch, sample))
                ):
                    roles.setdefault(TIME, index)
        if ID.key in self.given:
            roles |= self.match_columns(names, [ID])
        elif not _is_ipinyou(names):  # Its published counts include repeats. Several ids make one composite key.
            indices = sorted(self.find_candidates(names, ID), key=lambda index: normalize_name(names[index]) == "bidid")
            if len(indices) > 1 and normalize_name(names[indices[-1]]) == "bidid":
                roles[BID_ID] = indices.pop()
            roles |= {ID._replace(name=ID.name + "+" * count): index for count, index in enumerate(indices)}
        self.derives_time_features = tuple(names[: len(IPINYOU_RAW)]) == IPINYOU_RAW
        return roles

    def _validate_roles(
        self, header: Header, roles: dict[Column, int], reports_outcomes: bool, is_auctionnet: bool
    ) -> None:
        """Raise `InputError` unless the `roles` that were found suffice for the reading."""
        names = header.names
        reading = self.reading
        if tuple(names) == IPINYOU_RAW and not self.has_separate_clicks:
            raise InputError(
                "raw impressions have their clicks in other files; give the directory that holds imp.* and clk.*"
            )
        if reading.needs_pctr and PCTR not in roles and (_is_ipinyou(names) or tuple(names) == YZX_NAMES):
            raise InputError("the log has no pCTR; store it with `rtb data import` and then run `rtb ctr NAME`")
        has_price = PRICE in roles or reports_outcomes
        required = {
            CLICK: not has_price,
            PRICE: reading.needs_price and not has_price,
            PCTR: reading.needs_pctr,
            ADVERTISER: reading.advertiser is not None,
        }
        for column in (column for column, is_required in required.items() if is_required and column not in roles):
            if self.given.get(column.key) == "":
                raise InputError(f'`columns={{"{column.key}": ""}}` leaves out the {column.name}, which is needed')
            raise InputError(
                f"the header has no {column.name} column (it has {format_names(names)}); {self.get_error_hint(column)}"
            )

        if PRICE not in roles and PRICE.key not in self.given:
            prices = [names[index] for index in self._find_money_columns(names, roles, only_paid=reports_outcomes)]
            if prices:
                without = "say that each win paid its bid" if reports_outcomes else "store a click log that has none"
                raise InputError(
                    "the header has no price column by a usual name, but it has "
                    f"{format_names(prices)}; name the market "
                    f'price with `columns={{"price": NAME}}`, or {without} with `columns={{"price": ""}}`'
                )
        for column, effect in (
            (PRICE, "this is a click log: it serves click models, and cannot be replayed"),
            (CLICK, "clicks are unknown"),
        ):
            is_implied = reports_outcomes if column == PRICE else is_auctionnet or self.has_separate_clicks
            if not (column in roles or column.key in self.given or is_implied):
                hint = Schema.get_error_hint(self, column)
                reading.warn(f"No {column.name} column was found, so {effect}. If it has one, {hint}.")
        if not has_price:
            roles.pop(BID, None)
        money = [names[index] for column, index in roles.items() if column.rule == MONEY.rule]
        validation.validate_money_unit(money, reading.micros)

    def _find_money_columns(self, names: Sequence[str], roles: dict[Column, int], only_paid: bool) -> list[int]:
        """Return the indices of the columns that are named like money, apart from those that the caller has decided."""
        return [
            index
            for index, name in enumerate(names)
            if MONEY_WORDS.search(words := to_snake_case(name))
            and not (only_paid and (NOT_PAID_WORDS.search(words) or index in roles.values()))
            and not matches_column_name(name, (*self.reading.drop, *self.reading.keep))
        ]

    def _select_checked_columns(self, header: Header, roles: dict[Column, int]) -> dict[Column, int]:
        """Return the columns that may hold a currency, a count of impressions, or the real market price."""
        names = [normalize_name(name) for name in header.names]
        clicks_are_plural = CLICK in roles and names[roles[CLICK]] == "clicks"
        price_is_vague = PRICE in roles and PRICE.key not in self.given and names[roles[PRICE]] == "price"
        other_prices = self._find_money_columns(header.names, roles, only_paid=True) if price_is_vague else []
        checked = {}
        for index, name in enumerate(header.names):
            if index in roles.values() or matches_column_name(name, (*self.reading.drop, *self.reading.keep)):
                continue
            if COUNT_NAME.fullmatch(names[index]) or (clicks_are_plural and VAGUE_COUNT_NAME.fullmatch(names[index])):
                checked[Column(COUNT + name, "number", is_lenient=True)] = index
            elif PRICE in roles or BID in roles:
                if validation.is_currency_column(name, header.get_sample(index)):
                    checked[Column(CURRENCY + name, "text")] = index
                elif index in other_prices:
                    checked[Column(OTHER_PRICE + name, "number", is_lenient=True)] = index
        return checked

    def _select_features(self, header: Header, roles: dict[Column, int]) -> tuple[dict[Column, int], list[str]]:
        """Return the features, if any are needed, and the names withheld as outcomes. `drop` and `keep` are checked."""
        names = header.names
        reading = self.reading
        is_ipinyou = _is_ipinyou(names)
        # iPinYou's published models use the floor as a feature.
        exempt = find_column_indices(names, "slotprice") if is_ipinyou else []
        used = {
            index: column
            for column, index in roles.items()
            if column not in (ADVERTISER, AUCTION_TYPE) and index not in exempt
        }
        derived = IPINYOU_TIME_FEATURES if self.derives_time_features else ()
        dropped = _find_named_columns(
            [name for name in reading.drop if normalize_name(name) not in derived], names, "drop"
        )
        kept = _find_named_columns(reading.keep, names, "keep")
        if both := dropped & kept:
            raise InputError(f"{names[min(both)]!r} is given to both `drop=` and `keep=`")
        for index, column in used.items():
            is_outcome = column in (CLICK, PRICE, REVENUE)
            if is_outcome and index in kept:
                raise InputError(
                    f"{names[index]!r} is the {column.name}, which no bidder knows beforehand; it is no feature"
                )
            if index in dropped and column not in BID_LOG_COLUMNS and not column.name.startswith(ID.name):
                remedy = (
                    ""
                    if is_outcome or column.key not in ROLES
                    else f'; leave it out with `columns={{"{column.key}": ""}}`'
                )
                raise InputError(f"{names[index]!r} is the {column.name} column, and `drop=` is for features{remedy}")
        if not (
            reading.features or self.may_have_losses or MIN_BID_TO_WIN in roles
        ):  # A bid log's price model uses them.
            return {}, []
        if tuple(names) == YZX_NAMES:
            return {Column(TAGS + YZX_NAMES[2], "list"): 2}, []

        role_patterns = "|".join(
            pattern
            for column in (*ROLES.values(), DATE)
            if column not in (ADVERTISER, AUCTION_TYPE)
            for pattern in column.patterns
        )
        features: dict[str, tuple[Column, int]] = {}
        withheld = []
        for index, name in enumerate(names):
            key = name.strip().lower()
            if index not in kept:
                if not key or index in used or index in dropped or header.is_positional:
                    continue
                is_label = re.fullmatch(f"{ROW_LABEL.pattern}|{role_patterns}", normalize_name(name))
                if index not in exempt and (is_label or OUTCOME_WORDS.search(to_snake_case(name))):
                    withheld.append(name)
                    continue
            if key in features:
                raise InputError(f"two columns are named {key!r}; rename one")
            prefix = TAGS if TAG_WORDS.search(to_snake_case(name)) else CODES if is_ipinyou else FEATURE
            features[key] = Column(prefix + key, "list" if prefix == TAGS else "any"), index
        if len(features) > MAX_FEATURES:
            raise InputError(f"there are {len(features):,} feature columns, but at most {MAX_FEATURES:,} are read")
        return dict(features.values()), withheld


def _is_ipinyou(names: Sequence[str]) -> bool:
    return {"bidid", "payprice"} <= set(map(normalize_name, names))


def _rewrite_yzx(block: bytes) -> bytes:
    """Return `block` with tabs after the click and the price only, so that all of a row's indices are one cell."""
    return re.sub(rb"(?m)^ *(\S+) +(\S+) *", rb"\1\t\2\t", block.replace(b"\t", b" "))


def _find_pctr_unit(name: str) -> int | None:
    units = (
        unit
        for unit, words in PCTR_UNITS.items()
        if re.search(f"(?<![a-z])({words})(?![a-z])|ctr({words})", name.lower())
    )
    return next(units, None)


def _find_named_columns(given: Sequence[str], names: Sequence[str], argument: str) -> set[int]:
    for name in given:
        if not find_column_indices(names, name):
            raise InputError(f"there is no column {name!r} for `{argument}=`; there are {format_names(names)}")
    return {index for name in given for index in find_column_indices(names, name)}
