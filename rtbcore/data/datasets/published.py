"""Published statistics of the nine campaigns of the iPinYou Global RTB Bidding Algorithm Competition.

The data set is by Liao, Peng, Liu and Shen (2014). Prices are CPM quotes in fen.
"""

from typing import NamedTuple

from rtbcore.data.store.campaigns import Counts


class PublishedStatistics(NamedTuple):
    """The published statistics of one campaign."""

    train: Counts
    test: Counts
    price_quantiles: tuple[int, ...]  # of the training prices, at PRICE_LEVELS
    pctr_quantiles: tuple[float, ...]  # of the training pCTR over its mean, at PCTR_LEVELS
    correlation: float  # of log price and log pCTR


class BlobIds(NamedTuple):
    """The git blob ids of a campaign's two files."""

    train: str
    test: str


PRICE_LEVELS = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
PCTR_LEVELS = (0.01, 0.1, 0.5, 0.9, 0.99, 0.999, 0.9999)  # far into the upper tail, which holds much of the value
MAX_PRICE = 300  # iPinYou bid no more, and its logs hold only the auctions that it won

# Season 2: its days, and its daily seasonality by two-hour band from midnight.
TRAIN_DAYS = 7
TEST_DAYS = 3
BAND_TRAFFIC = (11.1, 2.5, 1.3, 3.0, 6.2, 10.8, 11.6, 11.2, 11.4, 10.5, 8.8, 11.6)  # per cent of a day's auctions
BAND_PRICE = (
    1.14,
    0.85,
    0.85,
    0.97,
    0.95,
    1.00,
    0.99,
    1.00,
    0.97,
    1.03,
    0.99,
    0.98,
)  # the band's mean price / the day's

CAMPAIGNS = {
    "1458": PublishedStatistics(
        train=Counts(auctions=3_083_056, clicks=2_454, cost=212_400_241),
        test=Counts(auctions=614_638, clicks=515, cost=45_216_454),
        price_quantiles=(5, 17, 32, 60, 80, 147, 267),
        pctr_quantiles=(0.0451, 0.125, 0.394, 0.933, 1.95, 159, 884),
        correlation=0.12,
    ),
    "2259": PublishedStatistics(
        train=Counts(auctions=835_556, clicks=280, cost=77_754_898),
        test=Counts(auctions=417_197, clicks=130, cost=43_497_557),
        price_quantiles=(5, 16, 29, 70, 150, 201, 281),
        pctr_quantiles=(0.0888, 0.21, 0.701, 2.19, 4.59, 7.81, 12),
        correlation=0.14,
    ),
    "2261": PublishedStatistics(
        train=Counts(auctions=687_617, clicks=207, cost=61_610_942),
        test=Counts(auctions=343_862, clicks=97, cost=28_795_996),
        price_quantiles=(2, 12, 20, 63, 148, 204, 284),
        pctr_quantiles=(0.134, 0.264, 0.692, 2.11, 4.85, 8.79, 14.3),
        correlation=0.12,
    ),
    "2821": PublishedStatistics(
        train=Counts(auctions=1_322_561, clicks=843, cost=118_082_339),
        test=Counts(auctions=661_964, clicks=378, cost=68_257_100),
        price_quantiles=(2, 19, 31, 66, 147, 201, 281),
        pctr_quantiles=(0.198, 0.37, 0.769, 1.87, 4.2, 7.83, 12.4),
        correlation=0.17,
    ),
    "2997": PublishedStatistics(
        train=Counts(auctions=312_437, clicks=1_386, cost=19_689_072),
        test=Counts(auctions=156_063, clicks=530, cost=8_617_148),
        price_quantiles=(5, 6, 18, 41, 88, 153, 257),
        pctr_quantiles=(0.241, 0.389, 0.909, 1.7, 2.83, 3.56, 4.76),
        correlation=0.08,
    ),
    "3358": PublishedStatistics(
        train=Counts(auctions=1_742_104, clicks=1_358, cost=160_943_087),
        test=Counts(auctions=300_928, clicks=260, cost=34_159_766),
        price_quantiles=(5, 20, 49, 77, 124, 199, 259),
        pctr_quantiles=(0.00465, 0.042, 0.214, 1.03, 6.75, 150, 531),
        correlation=0.12,
    ),
    "3386": PublishedStatistics(
        train=Counts(auctions=2_847_802, clicks=2_076, cost=219_066_895),
        test=Counts(auctions=545_421, clicks=445, cost=45_715_525),
        price_quantiles=(5, 20, 32, 67, 90, 169, 280),
        pctr_quantiles=(0.0747, 0.155, 0.514, 1.55, 7.97, 56.9, 183),
        correlation=0.34,
    ),
    "3427": PublishedStatistics(
        train=Counts(auctions=2_593_765, clicks=1_926, cost=210_239_915),
        test=Counts(auctions=536_795, clicks=366, cost=46_356_518),
        price_quantiles=(5, 21, 43, 76, 95, 168, 254),
        pctr_quantiles=(0.000294, 0.0163, 0.281, 1.01, 4.12, 202, 827),
        correlation=0.12,
    ),
    "3476": PublishedStatistics(
        train=Counts(auctions=1_970_360, clicks=1_027, cost=156_088_484),
        test=Counts(auctions=523_848, clicks=287, cost=43_627_585),
        price_quantiles=(5, 20, 40, 73, 94, 168, 252),
        pctr_quantiles=(0.000889, 0.00392, 0.256, 1.87, 9.42, 63.6, 378),
        correlation=0.11,
    ),
}

# The GitHub locations of the click / price / pCTR files. The commits and hashes pin their exact content.
REPOSITORY = "ostigg/dqn-rtb"
COMMIT = "e10fff29874f722eee85f30fd031fe8fb3e799ea"
SECOND_REPOSITORY = "manxing-du/cmdp-rtb"  # Du et al.'s own, with the same files under other names
SECOND_COMMIT = "c1ac77b2ea63ef5e25a331d6e0284abb8f19425e"
BLOB_IDS = {
    "1458": BlobIds("411ed8848a9ccc0e416dd20141cf5133884cc9dc", "ef00a0f6cb6d0e71adabc7cb28fb9b4ae1b5db39"),
    "2259": BlobIds("fae4c5c05a1eb65f7ec8fd5a5a8a157a64f13ba9", "d16591d87fa911099e6da668312ccfd2499eca1b"),
    "2261": BlobIds("4c2605c3c579bd6cedb12814839c72e695cf2f7a", "a7445de0740abd0204cc634b7a71f8abd583ff04"),
    "2821": BlobIds("7c5f84bd40bb62a1e6ea5eccbd4bdceefffdda00", "0740bc1760451a427933bfd4f5421e553c3638ce"),
    "2997": BlobIds("fec9ea0a07445c7eec39ddb286533fe55c10c2e3", "1cd4053f18ddf50a166897d79f76ef6e008deb16"),
    "3358": BlobIds("7fada4d527ae4f6836c7c0fa83584dcf41e234ad", "3ce728a268439894a15a4cab3b3535097273b419"),
    "3386": BlobIds("d64d703e428a51da4f14a1458a3f0b5dc0c753b3", "ea628ca161fb79a1b6217d07fc117f64400a1da6"),
    "3427": BlobIds("91b36099a6d2ff656f1fbb2d384b2bf8936b571c", "244ad9e87197c757c7a369608dea4d753c062c14"),
    "3476": BlobIds("383d5565d048655ca4d55d8d80b84bb9b721b50a", "76407a11ff546a680e69fc9b94ba64a49cd96f68"),
}
