import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from learners.bandits import rank_ads, read_ads
from learners.bandits.ad_breakdowns import combine_codes, compute_design_effect
from rtbcore import InputError


@pytest.fixture
def read_frames(tmp_path):
    def read(*frames, **columns):
        for index, frame in enumerate(frames):
            frame.to_csv(tmp_path / f"part{index}.csv", index=False)
        return read_ads(tmp_path, columns)

    return read


def make_report(**levels):
    rng = np.random.default_rng(0)
    frame = pd.MultiIndex.from_product([*levels.values(), list("xyz")], names=[*levels, "ad"]).to_frame(index=False)
    frame["impressions"] = rng.integers(1000, 9000, len(frame))
    return frame.assign(clicks=rng.binomial(frame.impressions, 0.02))


def make_log(row_count=3000):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "seen": pd.Timestamp("2025-03-01") + pd.to_timedelta(np.arange(row_count) * 100, "s"),
            "device": rng.choice(["phone", "desktop"], row_count),
            "ad": rng.choice(["x", "y"], row_count),
            "click": rng.binomial(1, 0.2, row_count),
        }
    )


DAYS = [f"2025-03-{day:02}" for day in range(1, 9)]


@pytest.mark.parametrize("levels", [{}, {"Tag": DAYS}, {"wave": [1, 2, 3]}, {"Day": DAYS, "slot": [1, 2], "os": "ab"}])
def test_read_ads_report_adjusts_for_breakdowns_but_not_metrics_names_or_ids(read_frames, levels):
    frame = make_report(**{name: list(values) for name, values in levels.items()})
    frame = frame.assign(
        ctr=(frame.clicks / frame.impressions).map("{:.1%}".format),
        reach=frame.impressions - 7,
        orders=frame.clicks // 60,
        status=frame.ad.map({"x": "on", "y": "on", "z": "off"}),
        headline=[f"text {index % 2}" for index in frame.index],
        row=[f"r{index}" for index in frame.index],
    )
    assert set(read_frames(frame).adjusted_for) == set(levels)


def test_read_ads_with_given_breakdown_replaces_detection(read_frames):
    frame = make_report(Day=DAYS, os=["a", "b"])
    assert read_frames(frame, breakdown="OS").adjusted_for == ["os"]
    assert read_frames(frame, breakdown="").adjusted_for == []


def test_read_ads_with_one_file_per_period_adjusts_for_file(read_frames):
    frame = make_report(Day=DAYS[:2]).drop(columns="Day")
    assert read_frames(frame[:3], frame[3:]).adjusted_for == ["file"]


def test_read_ads_overlapping_exports_count_each_row_once(read_frames):
    frame = make_report(Day=DAYS)
    expected = dict(read_frames(frame))
    first = frame[:15].copy()
    first.loc[12:, ["impressions", "clicks"]] //= 2  # The export's last day is partial.
    assert read_frames(pd.concat([frame[:15], frame[6:]])) == expected
    assert read_frames(first, frame[3:]) == expected
    with pytest.raises(InputError, match="another file has other counts"):
        read_frames(first, frame[12:])


@pytest.mark.parametrize(("cells", "total"), [(["$1,200.50", "$3"], 1203.5), (["1.200,50 €", "3,5 €"], 1204)])
def test_read_ads_cost_with_currency_is_parsed(read_frames, cells, total):
    assert rank_ads(read_frames(make_report()[:2].assign(Cost=cells))).cost.sum() == total


def test_read_ads_cost_in_several_currencies_is_ignored(read_frames):
    assert rank_ads(read_frames(make_report().assign(Cost=5, Currency=["USD", "JPY", "USD"]))).cost is None


def test_read_ads_log_adjusts_for_day_and_labels_but_not_outcomes_or_ids(read_frames):
    log = make_log()
    log = log.assign(
        event=[f"e{index}" for index in log.index],
        bought=log.click * (log.index % 2),
        page=np.where(log.click, "shop", np.where(log.index % 2, "home", "news")),
        dwell=log.index % 40 + 40 * log.click,
    )
    report = read_frames(log)
    assert (report.adjusted_for, report.stratum.max() + 1, report.design_effect) == (["seen", "device"], 8, 1)
    assert report["x"] == ((log.ad == "x").sum(), log.click[log.ad == "x"].sum())


def test_read_ads_log_with_copied_users_or_overlapping_files_counts_each_once(read_frames):
    log = make_log(600)
    expected = dict(read_frames(log))
    assert read_frames(pd.concat([log.assign(userid=log.index)] * 3)) == expected
    assert read_frames(log[:400], log[200:]) == expected


def test_rank_ads_log_with_correlated_users_keeps_totals_and_widens_intervals(read_frames):
    rng = np.random.default_rng(0)
    user = np.repeat(np.arange(200), 20)
    log = pd.DataFrame({"user_id": user, "ad": user % 2, "click": rng.binomial(1, rng.beta(1, 4, 200)[user])})
    clustered, independent = (rank_ads(read_frames(frame)) for frame in (log, log.drop(columns="user_id")))
    assert clustered.impressions.tolist() == [2000, 2000]
    inflation = independent.effective_impressions / clustered.effective_impressions
    assert inflation == pytest.approx(1 + 19 / 6, rel=0.25)  # The intraclass correlation of Beta(1, 4) is 1/6.


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 99), st.integers(0, 1)), min_size=4, max_size=30))
def test_design_effect_matches_reference_implementation(rows):
    ad, cluster, click = np.array(rows).T
    ad = np.unique(ad, return_inverse=True)[1]
    assert combine_codes(ad, [cluster]).tolist() == [sorted({*zip(ad, cluster)}).index(one) for one in zip(ad, cluster)]  # noqa: B905
    indicators = np.eye(ad.max() + 1)[ad]
    residual = click - np.array([click[ad == one].mean() for one in ad])
    scores = (indicators - indicators.mean(axis=0)) * residual[:, None]
    robust = sum((scores[cluster == one].sum(axis=0) ** 2).sum() for one in set(cluster))
    expected = robust / (scores**2).sum() if scores.any() else 1
    assert compute_design_effect(ad, np.zeros_like(ad), click, cluster) == pytest.approx(expected)
