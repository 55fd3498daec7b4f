import numpy as np
import pandas as pd
import pytest

from rtbcore import InputError
from rtbcore.data import load_campaign, read_log


def make_auctions(mean_pctr, row_count=2000):
    rng = np.random.default_rng(0)
    pctr = rng.uniform(0.2 * mean_pctr, 1.8 * mean_pctr, row_count).round(6)
    return pd.DataFrame({"click": (rng.random(row_count) < pctr).astype(int), "price": 50, "pctr": pctr})


@pytest.mark.parametrize("mean_pctr", [0.003, 0.03], ids=["below 1%", "above 1%"])
@pytest.mark.parametrize(
    ("header", "unit"),
    [("pCTR (in percent)", 100), ("pCTR (%)", 100), ("pred_ctr_pct", 100), ("pctr [bps]", 10_000), ("pctr", 100)],
)
def test_pctr_unit_is_detected_from_header_or_clicks(tmp_path, header, unit, mean_pctr):
    original = make_auctions(mean_pctr)
    frame = original.drop(columns="pctr").assign(**{header: original.pctr * unit})
    frame.to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    frame.to_parquet(tmp_path / "log.parquet")
    for data in (frame, tmp_path / "log.csv", tmp_path / "log.parquet"):
        np.testing.assert_allclose(read_log(data).pctr, original.pctr, rtol=1e-6)


def test_percent_sign_under_percent_header_is_applied_once(tmp_path):
    (tmp_path / "log.csv").write_text("click,price,pCTR (%)\n0,5,0.5%\n1,5,2\n")
    np.testing.assert_allclose(read_log(tmp_path / "log.csv").pctr, [0.005, 0.02])


def test_split_without_clicks_uses_pctr_unit_of_other_split():
    train = make_auctions(0.003)
    test = train[train.click == 0][:300]
    campaign = load_campaign(train=train.assign(pctr=train.pctr * 100), test=test.assign(pctr=test.pctr * 100))
    np.testing.assert_allclose(campaign.test.pctr, test.pctr, rtol=1e-6)


def test_miscalibrated_or_clickless_pctrs_are_not_rescaled():
    original = make_auctions(0.03)
    for frame in (original.assign(pctr=original.pctr * 8), original.assign(click=0)):
        np.testing.assert_allclose(read_log(frame).pctr, frame.pctr, rtol=1e-6)


def test_single_pctr_above_one_raises():
    frame = make_auctions(0.003)
    frame.loc[6, "pctr"] = 50
    with pytest.raises(InputError, match="row 7: the pCTR is '50'"):
        read_log(frame)


@pytest.mark.parametrize("clicked_pctr", [1, 0.5])
def test_pctr_proportional_to_click_raises(clicked_pctr):
    frame = make_auctions(0.03)
    with pytest.raises(InputError, match="the outcome and no prediction"):
        read_log(frame.assign(pctr=frame.click * clicked_pctr))
