import pandas as pd
import pytest

from rtbcore import price_quality
from rtbcore.data import load_campaign
from tests.prices.markets import make_slot_log


@pytest.fixture
def frame():
    log = make_slot_log(rows=4000)
    return pd.DataFrame({"click": log.click, "price": log.price, "slot": log.features["slot"]})


def test_price_log_without_pctr_scores_same_stored_or_from_file(rtb, frame, tmp_path):
    frame.to_csv(tmp_path / "wins.csv", index=False)
    rtb("data", "import", tmp_path / "wins.csv", "--name", "wins")
    stored = rtb("price", "wins", "--split", "3/4", "--json").json
    from_file = rtb("price", "--log", tmp_path / "wins.csv", "--split", "3/4", "--json").json
    assert stored["anlp"] == from_file["anlp"] < stored["anlp_pooled"]
    assert stored["features"] == ["slot"] and stored["auctions"] == 1000


@pytest.mark.slow
def test_price_decimal_prices_print_tick_and_write_plot(rtb, frame, tmp_path):
    frame.assign(price=frame["price"] / 100).to_csv(tmp_path / "wins.csv", index=False)
    assert "in steps of 0.01" in rtb("price", "--log", tmp_path / "wins.csv", "--plot", tmp_path / "plot.svg").out
    assert "<svg" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_price_synthetic_campaign_matches_python_api(rtb):
    document = rtb("price", "2997", "--json").json
    assert document["source"] == "simulated" and document["features"][0] == "simulated_slot"
    assert document["anlp"] == price_quality(load_campaign("2997")).anlp < document["anlp_pooled"] - 0.3


@pytest.mark.slow
def test_replay_by_synthetic_slot_lists_all_slots(rtb):
    table = rtb("replay", "--campaign", "2997", "--agent", "lin", "--by", "simulated_slot").out
    first_cells = {line.split()[0] for line in table.splitlines() if line.strip()}
    assert first_cells >= {str(slot) for slot in range(1, 13)}
