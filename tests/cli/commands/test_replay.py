"""What `rtb replay` shows of a bid log."""

import json

import numpy as np
import pandas as pd
import pytest

from bidders import Logged, Planner
from rtbcore import figures, replay
from rtbcore.data import load_campaign

ROW_COUNT = 2000


@pytest.fixture
def bid_frame():
    rng = np.random.default_rng(0)
    pctr, price, bid = rng.uniform(0.01, 0.3, ROW_COUNT), rng.integers(1, 99, ROW_COUNT), rng.integers(9, 70, ROW_COUNT)
    won = bid >= price
    columns = {
        "pctr": pctr,
        "bid": bid,
        "won": won,
        "price": price * won,
        "click": won & (rng.random(ROW_COUNT) < pctr),
    }
    columns["time"] = pd.date_range("2025-03-03", periods=ROW_COUNT, freq="7min")
    return pd.DataFrame(columns).assign(advertiser=rng.choice(["north", "south"], ROW_COUNT))


@pytest.fixture
def command(bid_frame, tmp_path):
    bid_frame.to_csv(tmp_path / "bids.csv", index=False)
    return "replay", "--log", tmp_path / "bids.csv", "--advertiser", "all", "--agent", "planner"


def test_replay_on_bid_log_opens_with_gain_and_saving(rtb, command):
    document = json.loads(rtb(*command, "--json").out)
    conclusions, table, notes = rtb(*command).out.split("\n\n")
    assert conclusions.startswith(f"planner wins {document['gain']:.1%} more expected clicks")
    assert f"{document['saving']:.1%} less spend" in conclusions
    assert f"confirms {1 - document['unconfirmed']:.1%}" in conclusions
    (clicks_row,) = (line.split() for line in table.splitlines() if line.startswith("clicks"))
    assert clicks_row[1] == clicks_row[-1] == "–" != clicks_row[2]  # those of the logged bids alone
    assert len(notes.splitlines()) <= 3


def test_replay_at_other_budget_gives_no_verdict_and_three_notes(rtb, command):
    conclusions, table, notes = rtb(*command, "--budget", 50).out.split("\n\n")
    assert "than the logged" not in conclusions and "logged" not in table and "eCPC" not in table
    assert len(notes.splitlines()) == 3


def test_breakdown_by_advertiser_has_logged_and_proposed_spend(rtb, command, bid_frame):
    document = json.loads(rtb(*command, "--by", "advertiser", "--json").out)
    expected = bid_frame[ROW_COUNT // 2 :].groupby("advertiser")["price"].sum() / 1000
    assert {row["group"]: row["logged_spend"] for row in document["breakdown"]} == pytest.approx(expected.to_dict())
    assert sum(row["spend"] for row in document["breakdown"]) == pytest.approx(document["spend"])
    assert "logged spend  proposed spend" in rtb(*command, "--by", "advertiser").out


def test_episodes_figure_on_bid_log_has_dates_and_no_clicks(bid_frame):
    campaign = load_campaign(log=bid_frame, advertiser="all")
    figure = figures.episodes({agent.name: replay(campaign, agent, saving=False) for agent in (Planner(), Logged())})
    assert "cumulative clicks" not in [axes.get_ylabel() for axes in figure.axes]
    assert figure.axes[0].lines[0].get_xdata()[-1] == bid_frame["time"].iloc[-1]


def test_logged_totals_on_shared_requests_belong_to_logged_winner(bid_frame):
    winners = bid_frame.assign(request_id=range(ROW_COUNT), advertiser="north")
    rivals = winners.assign(advertiser="south", pctr=winners["pctr"] * 2, bid=1, won=False, price=0, click=False)
    campaign = load_campaign(log=pd.concat([winners, rivals]).sort_values("time"), advertiser="all")
    result, logged = replay(campaign, Planner(), trace=True), replay(campaign, Logged())
    wins = winners[ROW_COUNT // 2 :].query("won")
    assert [result.logged_value, logged["value"]] == pytest.approx([wins["pctr"].sum()] * 2)
    assert result["calibration"] == pytest.approx(wins["pctr"].sum() / wins["click"].sum())
    spend = result.by("advertiser").set_index("group")[["logged_spend", "spend"]]
    assert spend.loc["north"].tolist() == pytest.approx([wins["price"].sum() / 1000, 0])
    assert spend.loc["south"].tolist() == pytest.approx([0, result["spend"]])
