"""Published results on the iPinYou test logs, at a budget share of 1/32."""

from typing import NamedTuple

CAMPAIGNS = ("1458", "2259", "2261", "2821", "2997", "3358", "3386", "3427", "3476")


class CaiResult(NamedTuple):
    """A row of Cai et al.'s table."""

    impressions: int
    clicks: int
    cost: int


# Cai et al. (2017), by agent.
CAI_TABLE = "Cai et al."
CAI_CAMPAIGN = "2997"
CAI_B0 = 10  # of their lin
CAI = {
    "mcpc": CaiResult(impressions=14_752, clicks=48, cost=307_751),
    "lin": CaiResult(impressions=32_208, clicks=71, cost=203_610),
    "ss-mdp": CaiResult(impressions=40_395, clicks=80, cost=306_637),
    "rlb": CaiResult(impressions=39_680, clicks=78, cost=304_375),
}

# Yakovleva, Popov and Filchenkov: by table, metric and agent, in the order of CAMPAIGNS.
_SAC_CLICKS = (461, 15, 9, 40, 88, 212, 89, 294, 170)  # tables IV and VII share these two rows
_SAC_ECPC = (2.86, 67.33, 92.50, 34.18, 3.76, 3.33, 14.69, 4.16, 4.72)
YAKOVLEVA: dict[tuple[str, str], dict[str, tuple[float, ...]]] = {
    ("IV", "clicks"): {
        "dqn": (458, 9, 15, 30, 66, 190, 43, 290, 133),
        "dqn+ortb1": (417, 13, 8, 26, 88, 197, 58, 262, 157),
        "sac": (463, 9, 13, 40, 63, 204, 90, 283, 164),
        "sac+ortb1": _SAC_CLICKS,
    },
    ("IV", "ecpc"): {
        "dqn": (1.46, 104.9, 56.23, 55.31, 3.77, 2.09, 2.93, 2.83, 3.26),
        "dqn+ortb1": (0.24, 77.69, 104.06, 32.58, 3.96, 1.89, 22.54, 0.63, 7.54),
        "sac": (2.47, 116.23, 64.87, 33.77, 6.01, 2.77, 14.10, 2.12, 4.02),
        "sac+ortb1": _SAC_ECPC,
    },
    ("VI", "impressions"): {
        "lin": (37_351, 16_177, 20_306, 44_596, 20_425, 11_383, 27_672, 26_117, 22_793),
        "rand": (28_024, 15_388, 15_346, 23_679, 8_794, 9_202, 22_191, 21_931, 19_110),
        "drlb": (54_085, 44_983, 45_023, 78_763, 19_583, 12_582, 36_381, 29_564, 26_691),
        "sac+ortb1": (51_810, 37_822, 41_434, 83_071, 42_894, 12_254, 34_202, 27_024, 17_411),
    },
    ("VI", "share_of_budget"): {
        "lin": (1.0,) * 9,
        "rand": (1.0,) * 9,
        "drlb": (0.972, 0.902, 0.828, 0.907, 0.966, 0.913, 0.980, 0.967, 0.978),
        "sac+ortb1": (0.974, 0.901, 0.900, 1.0, 1.0, 0.914, 0.977, 0.950, 0.957),
    },
    ("VII", "clicks"): {
        "lin": (464, 7, 9, 40, 64, 189, 55, 203, 162),
        "rlb": (424, 12, 11, 47, 82, 199, 61, 261, 131),
        "cmdp": (464, 13, 8, 39, 71, 208, 92, 292, 181),
        "drlb": (465, 9, 8, 36, 52, 205, 88, 296, 171),
        "sac+ortb1": _SAC_CLICKS,
    },
    ("VII", "ecpc"): {
        "lin": (1.09, 173.52, 105.67, 40.26, 2.73, 3.77, 5.52, 6.55, 5.92),
        "rlb": (3.09, 101.2, 87.39, 39.0, 3.7, 4.29, 21.21, 5.14, 9.87),
        "cmdp": (2.71, 89.47, 118.10, 45.32, 2.95, 3.38, 12.99, 4.47, 7.16),
        "drlb": (3.22, 104.9, 89.2, 41.8, 7.28, 3.36, 15.2, 4.4, 7.52),
        "sac+ortb1": _SAC_ECPC,
    },
    ("X", "clicks"): {
        "lin": (105, 4, 9, 15, 36, 48, 34, 47, 39),
        "drlb": (131, 7, 7, 6, 61, 108, 22, 54, 43),
        "sac+ortb1": (454, 4, 5, 20, 76, 82, 61, 26, 95),
    },
    ("X", "ecpc"): {
        "lin": (14.6, 261.6, 95.8, 110.7, 10.8, 15.7, 40.2, 28.6, 33.7),
        "drlb": (11.4, 143.2, 118.1, 269.6, 6.3, 6.7, 58.8, 24.1, 29.3),
        "sac+ortb1": (1.7, 133.9, 87.2, 36.8, 3.4, 8.9, 17.4, 50.2, 13.2),
    },
}


def get_published_value(table: str, metric: str, campaign: str, agent: str) -> float | None:
    """Return the published `metric` of `agent` on the iPinYou `campaign`, or None if `table` lacks it."""
    if table == CAI_TABLE:
        return CAI[agent]._asdict().get(metric) if campaign == CAI_CAMPAIGN else None
    by_campaign = YAKOVLEVA.get((table, metric), {}).get(agent)
    return by_campaign[CAMPAIGNS.index(campaign)] if by_campaign else None
