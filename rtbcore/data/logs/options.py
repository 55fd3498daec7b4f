"""The columns of an auction log, and the caller's choices about reading them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rtbcore.data.tables.schema import (
    BOOLEAN_WORDS,
    FLAG,
    LOGGER,
    MAX_NUMBER,
    Column,
    Notes,
    find_column_indices,
    parse_given_names,
)
from rtbcore.model.log import Auction
from rtbcore.utils.errors import InputError
from rtbcore.utils.time_zones import UNITS_PER_SECOND

MISSING_AMOUNT = -1  # an empty cell of a bid log, as many logs write it themselves
MONEY = Column("money", "number", rule="a plain number between 0 and 1e15")
CLICK = FLAG._replace(
    name="click", patterns=("clicks?|clicked|clk|isclick",), rule="0 or 1, or a count up to 100", high=100
)
PRICE = MONEY._replace(name="price", patterns=("(market|pay|paying|win|winning)?price",))
PCTR_NAMES = "pctr|theta|predictedctr|predctr"
PCTR = Column("pCTR", "number", (PCTR_NAMES,), "a number between 0 and 1", high=100, percent=1)  # it may be in per cent
FLOOR = MONEY._replace(name="floor", patterns=("floor|floorprice|bidfloor|reserveprice|slotprice",), default=0)
TIME = Column("time", "any", ("time|timestamp|datetime|ts|eventtime",))
DATE = Column("date", "any", ("date",))
HOUR = Column("hour of day", "any", ("hour|hr|hourofday",))
USER = Column("user", "text", ("user|userid|uid|ipinyouid",))
LOOKALIKE = Column("lookalike", "number", ("lookalike(score)?",), "a number", low=-MAX_NUMBER)
ADVERTISER = Column("advertiser", "text", ("advertiser", "advertiserid", "advertisernumber", "advid", "advertisername"))
ID = Column("id", "text", ("(auction|request|bid|impression)id",))
BID_ID = ID._replace(name="id of bid")  # beside a request's id, it differs between the request's rows
REQUEST = "request"  # the key of `Log.request`
VALUE = MONEY._replace(name="value")  # "value" and "revenue" mean too many things to be found by name.
REVENUE = MONEY._replace(name="revenue", default=0)
BID_NAMES = ("bidprice", "bidamount", "bidcpm", "(our|my|logged|submitted)bid", "bid")
BID = MONEY._replace(name="bid", patterns=BID_NAMES, low=MISSING_AMOUNT, default=MISSING_AMOUNT)
MIN_BID_TO_WIN = BID._replace(name="min_bid_to_win", patterns=("(minbid|minimumbid|min|auctionmin)towin|mbtw",))
WON = FLAG._replace(
    name="won",
    patterns=("(is)?w[io]n|haswon|didwin|w[io]nflag|bidwon|auctionwon",),
    rule='0 or 1; if the column means something else, leave it out with `columns={"won": ""}`',
    default=0,
    words=(*BOOLEAN_WORDS, ("won", 1), ("win", 1), ("lost", 0), ("loss", 0), ("lose", 0)),
)
AUCTION_TYPE = Column("auction_type", "text", ("auctiontype", "at"))
BID_LOG_COLUMNS = (BID, WON, MIN_BID_TO_WIN, AUCTION_TYPE)
# The columns that `columns=` can name, by key.
ROLES = {
    column.key: column
    for column in (CLICK, PRICE, PCTR, TIME, FLOOR, USER, LOOKALIKE, ADVERTISER, ID, VALUE, REVENUE, *BID_LOG_COLUMNS)
}

# The prefixes of the keys of other columns in a batch. The last three are read only to be validated.
FEATURE = "feature:"
TAGS = "tags:"
CODES = "codes:"  # a feature that is a category even if it holds decimals
COUNT = "count:"
OTHER_PRICE = "other price:"
CURRENCY = "currency:"


@dataclass(frozen=True)
class Reading(Notes):
    """How to read a source.

    Attributes:
        columns: Header names by key, such as {"price": "win_price"}. The name "" leaves an optional column out.
            In a file with no header, a name is a position from 1.
        per_impression: Prices are for one impression, and not for a thousand.
        micros: Money is in millionths.
        time_unit: "s", "ms", "us" or "ns", for times that count it from any start.
        time_format: The `strptime` format of the times.
        max_bad_rows: The number of malformed rows that may be skipped.
        advertiser: Keep only this advertiser's rows. "all" sets `pools_advertisers` instead.
        features: Read the other columns too, as features.
        needs_pctr: Refuse a log that has no pCTR, unless `columns` names a value to bid on.
        pctr_unit: The pCTR of a certain click where the header names no unit: 1, or 100 for per cent.
        quantities: The features that are quantities and not categories, if a training log has decided that.
        note: Called with each remark for the user, such as that rows were sorted.
        needs_price: Refuse a log that has no prices. Otherwise it is read as a click log.
        drop: Header names of features to leave out.
        keep: Header names of columns to keep as features, though they would be left out.
        pools_advertisers: Several advertisers' rows are meant to be one log.
        auction: The type of a bid log that states none.
        include_no_bids: A campaign also offers the requests on which its bid log made no bid.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    per_impression: bool = False
    advertiser: str | int | None = None
    features: bool = False
    needs_pctr: bool = True
    pctr_unit: int = 1
    quantities: frozenset[str] | None = None
    note: Callable[[str], None] = LOGGER.warning
    needs_price: bool = True
    drop: Sequence[str] = ()
    keep: Sequence[str] = ()
    pools_advertisers: bool = False
    time_unit: str | None = None
    auction: Auction | None = None
    micros: bool = False
    time_format: str | None = None
    max_bad_rows: int = 0
    include_no_bids: bool = False
    _reported: set[str] = field(default_factory=set, repr=False, compare=False)  # shared with copies made by `replace`

    def __post_init__(self) -> None:
        if self.time_unit not in (None, *UNITS_PER_SECOND):
            raise InputError(f"`time_unit=` is {self.time_unit!r}, but must be one of {', '.join(UNITS_PER_SECOND)}")
        if self.time_unit and self.time_format:
            raise InputError("`time_unit=` and `time_format=` each say how to read the times; give only one")
        if not (isinstance(self.max_bad_rows, int) and self.max_bad_rows >= 0):
            raise InputError(f"`max_bad_rows=` is {self.max_bad_rows!r}, but must be an integer from 0")
        parsed: dict[str, object] = {"columns": parse_given_names(self.columns, ROLES)}
        for name, names in (("drop", self.drop), ("keep", self.keep)):
            parsed[name] = tuple(str(one).strip() for one in ([names] if isinstance(names, str) else names))
        if str(self.advertiser).strip().lower() == "all":
            parsed |= {"advertiser": None, "pools_advertisers": True}
        vars(self).update(parsed)
        if self.columns.get(VALUE.key):
            vars(self)["needs_pctr"] = False


def matches_column_name(name: str, names: Sequence[str]) -> bool:
    """Return whether one of the caller's `names`, such as those of `keep=`, is a spelling of the header's `name`."""
    return any(find_column_indices([name], one) for one in names)
