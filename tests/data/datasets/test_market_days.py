import zipfile

import numpy as np
import pandas as pd
import pytest

from rtbcore.data import read_market_days
from rtbcore.data.datasets import market_days
from rtbcore.data.tables import sources
from rtbcore.utils.errors import InputError


def build_market_frame(periods=(7,), advertisers=(3, 0, 11), steps=(0, 2, 47), per_step=4, restart=False):
    rng = np.random.default_rng(0)
    rows = [
        {
            "deliveryPeriodIndex": period,
            "advertiserNumber": advertiser,
            "advertiserCategoryIndex": advertiser // 8,
            "budget": 100.5 + advertiser + period,
            "CPAConstraint": 60 + advertiser,
            "timeStepIndex": step,
            "pvIndex": index if restart else 10**9 + 1000 * step + 7 * index,
            "pValue": rng.integers(1, 64) / 64,
            "pValueSigma": rng.integers(64) / 64,
            "bid": 1,
        }
        for period in periods
        for advertiser in advertisers
        for step in steps
        for index in range(per_step)
    ]
    return pd.DataFrame(rows).astype(float)


def assert_matches_reference(days, frame):
    assert [day.number for day in days] == sorted(set(frame.deliveryPeriodIndex))
    for day, (_, rows) in zip(days, frame.groupby("deliveryPeriodIndex"), strict=True):
        table = rows.pivot(index="advertiserNumber", columns=["timeStepIndex", "pvIndex"]).sort_index(axis=1).fillna(0)
        assert day.pctr.dtype == np.float32 and day.pctr.flags.c_contiguous
        assert day.pctr.tolist() == table["pValue"].to_numpy().tolist()
        assert day.pctr_sigma.tolist() == table["pValueSigma"].to_numpy().tolist()
        steps = [step for step, _ in table["pValue"].columns]
        assert np.diff(day.step_starts).tolist() == [steps.count(step) for step in range(48)]
        constants = rows[["advertiserNumber", "advertiserCategoryIndex", "budget", "CPAConstraint"]]
        assert list(day.advertisers) == sorted(set(constants.itertuples(index=False, name=None)))


def write_csv(frame, path):
    frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("order", ["advertiser", "auction", "random, with gaps"])
def test_read_market_days_in_any_row_order_matches_reference(order, restart, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 600)
    frame = build_market_frame(periods=(10, 9), restart=restart)
    if order == "auction":
        frame = frame.sort_values(["timeStepIndex", "pvIndex"])
    elif order != "advertiser":
        frame = frame.sample(frac=0.7, random_state=1)
    assert_matches_reference(read_market_days(write_csv(frame, tmp_path / "period-9.csv")), frame)


@pytest.mark.parametrize("form", ["directory", "glob", "zip", "parquet", "csv partitions", "jsonl", "semicolons"])
def test_read_market_days_in_each_format_matches_reference(form, tmp_path):
    frame = build_market_frame(periods=(9, 10))
    path = tmp_path / "days"
    path.mkdir()
    if form == "parquet":
        frame.astype({"deliveryPeriodIndex": int}).to_parquet(path, partition_cols=["deliveryPeriodIndex"])
    elif form == "csv partitions":
        for period, rows in frame.groupby("deliveryPeriodIndex"):
            (path / f"deliveryPeriodIndex={period}").mkdir()
            write_csv(rows.iloc[:, 1:], path / f"deliveryPeriodIndex={period}" / "part.csv")
    elif form == "jsonl":
        frame.to_json(path / "all.jsonl", orient="records", lines=True)
    elif form == "semicolons":
        (path / "all.csv").write_text(
            "pValue by day\n\n" + frame.rename(columns=str.upper).to_csv(sep=";", decimal=",")
        )
    else:
        files = [write_csv(frame[:50], path / "b.csv.gz"), write_csv(frame[50:], path / "a.csv")]
        if form == "glob":
            path /= "*.csv*"
        elif form == "zip":
            path = tmp_path / "days.zip"
            with zipfile.ZipFile(path, "w") as archive:
                for file in files:
                    archive.write(file, file.name)
    assert_matches_reference(read_market_days(path), frame)


def test_read_market_days_accepts_missing_optional_columns_and_extra_steps(tmp_path):
    frame = build_market_frame(steps=(0, 59)).drop(columns=["pValueSigma", "advertiserCategoryIndex"])
    (day,) = read_market_days(write_csv(frame, tmp_path / "a.csv"))
    assert (day.steps, day.pctr_sigma, day.advertisers[-1].category) == (60, None, 0)


def test_market_day_is_read_only_on_index_access(tmp_path):
    write_csv(build_market_frame(periods=[7]).assign(pValue=-1), tmp_path / "period-7.csv")
    write_csv(build_market_frame(periods=[8]), tmp_path / "period-8.csv")
    days = read_market_days(tmp_path)
    assert (len(days), days[-1].number, [day.number for day in days[1:]]) == (2, 8, [8])
    with pytest.raises(InputError, match=r"period-7.csv: line 2: the pValue is '-1'"):
        days[0]


def test_large_file_with_other_period_than_its_name_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 600)
    monkeypatch.setattr(market_days, "SMALL_FILE_BYTES", 600)
    days = read_market_days(write_csv(build_market_frame(periods=(7, 8)), tmp_path / "period-7.csv"))
    with pytest.raises(InputError, match="holds period 8 too; rename it"):
        days[0]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("pvIndex", 10**9, "advertiser 3 has two rows for pvIndex 1000000000 of step 0"),
        ("budget", 5, "advertiser 3 has the budget 110.5 and also 5,"),
        ("CPAConstraint", 5, "advertiser 3 has the CPAConstraint 63 and also 5,"),
        ("CPAConstraint", 0, "line 3: the CPAConstraint is '0.0'"),
        ("pValue", np.nan, "line 3: the pValue is missing"),
        ("timeStepIndex", 0.5, "line 3: the timeStepIndex is '0.5', but must be a whole number"),
    ],
)
def test_market_day_with_invalid_row_raises(column, value, message, tmp_path):
    frame = build_market_frame()
    frame.loc[1, column] = value
    with pytest.raises(InputError, match=message):
        read_market_days(write_csv(frame, tmp_path / "a.csv"))[0]


def test_market_day_outside_size_limits_raises(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="only one advertiser"):
        read_market_days(write_csv(build_market_frame(advertisers=[1]), tmp_path / "a.csv"))[0]
    monkeypatch.setattr(market_days, "MAX_CELLS", 35)
    with pytest.raises(InputError, match="3 advertisers and 12 auctions, but their product may be at most 35"):
        read_market_days(write_csv(build_market_frame(), tmp_path / "a.csv"))[0]


def test_read_market_days_with_other_schema_raises_immediately(tmp_path):
    for frame, message in [
        (build_market_frame().drop(columns="budget"), "no header with budget$"),
        (pd.DataFrame({"click": [0], "price": [1]}), "not one of AuctionNet's period files"),
        (build_market_frame()[:0], "no auctions"),
    ]:
        with pytest.raises(InputError, match=message):
            read_market_days(write_csv(frame, tmp_path / "a.csv"))
    with pytest.raises(InputError, match="No such file"):
        read_market_days(tmp_path / "b.csv")
