import zipfile

import pandas as pd
import pytest

from rtbcore.competition import simulated_market

SMALL_MARKET_ARGS = ["--auctions", 480, "--days", 1]
BASE_CLASS = """
class BaseBiddingStrategy:
    def __init__(self, budget=100, name="base", cpa=2, category=1):
        self.budget = self.remaining_budget = budget
        self.cpa = cpa
"""
STRATEGY = """
from {base} import BaseBiddingStrategy

class PlayerBiddingStrategy(BaseBiddingStrategy):
    def reset(self):
        self.remaining_budget = self.budget

    def bidding(self, step, pvalues, sigmas, pvalue_history, bids, auctions, impressions, least_costs):
        return self.cpa * pvalues
"""


@pytest.fixture
def periods_directory(tmp_path):
    """A directory with three period files of five advertisers."""
    directory = tmp_path / "traffic"
    directory.mkdir()
    for day in simulated_market(days=2, auctions=200):
        rows = [
            (
                day.number + 7,
                advertiser.number,
                advertiser.category,
                advertiser.budget,
                advertiser.max_cpc,
                step,
                index,
                day.pctr[advertiser.number, index],
                0.1,
            )
            for advertiser in day.advertisers[:5]
            for step in range(48)
            for index in range(day.step_starts[step], day.step_starts[step + 1])
        ]
        names = "deliveryPeriodIndex advertiserNumber advertiserCategoryIndex budget CPAConstraint timeStepIndex"
        columns = [*names.split(), "pvIndex", "pValue", "leastWinningCost"]
        pd.DataFrame(rows, columns=columns).to_csv(directory / f"period-{day.number + 7}.csv", index=False)
    return directory


@pytest.mark.slow
def test_compete_json_has_run_per_advertiser_and_agent(rtb):
    document = rtb("compete", "--agent", "lin,bslb", "--uncapped", "BSLB", *SMALL_MARKET_ARGS, "--json").json
    assert (document["source"], document["dynamics"]) == ("simulated", "blocks")
    assert len({(run["advertiser"], run["agent"]) for run in document["runs"]}) == len(document["runs"]) == 96
    keys = {"advertiser", "agent", "budget", "max_cpc", "spend", "value", "score", "optimum", "share_of_optimum"}
    assert keys <= set(document["runs"][0])
    assert {row["agent"]: row["has_target"] for row in document["summary"]} == {"lin": True, "bslb": False}
    for row in document["summary"]:
        shares = [run["share_of_optimum"] for run in document["runs"] if run["agent"] == row["agent"]]
        assert row["share_of_optimum"] == pytest.approx(sum(shares) / 48)


@pytest.mark.slow
def test_compete_dynamics_option_appears_in_title_and_json(rtb):
    args = ["compete", "--agent", "const", *SMALL_MARKET_ARGS, "--dynamics"]
    assert "1 day, 1 seed; drift dynamics" in rtb(*args, "drift").out
    assert rtb(*args, "cycle", "--json").json["dynamics"] == "cycle"


@pytest.mark.slow
def test_compete_all_outputs_are_labeled_simulated(rtb, periods_directory, tmp_path):
    report, csv, plot = (tmp_path / name for name in ("report.html", "runs.csv", "day.svg"))
    output = rtb(
        "compete", "--log", periods_directory, "--agent", "lin,const", "--report", report, "--csv", csv, "--plot", plot
    ).out
    assert "SIMULATED market: 5 advertisers, 200 auctions a day, second price; 2 days, 2 seeds\n" in output
    assert "const (no cap)" in output
    assert "SIMULATED" in report.read_text("utf-8") and "SIMULATED" in plot.read_text("utf-8")
    assert set(pd.read_csv(csv)["source"]) == {"simulated"}


@pytest.mark.slow
def test_compete_zip_matches_directory_and_options_apply(rtb, periods_directory, tmp_path):
    with zipfile.ZipFile(tmp_path / "traffic.zip", "w") as archive:
        for file in periods_directory.iterdir():
            archive.write(file, file.name)
    options = ["--agent", "lin", "--days", 1, "--seeds", 2, "--json"]
    runs = rtb("compete", "--log", periods_directory, *options).json["runs"]
    assert {(run["day"], run["seed"]) for run in runs} == {(8, 0), (8, 1)}
    assert rtb("compete", "--log", tmp_path / "traffic.zip", *options).json["runs"] == runs
    assert rtb("compete", "--log", periods_directory, *options, "--auction", "first").json["runs"] != runs
    assert rtb("compete", "--log", periods_directory, *options, "--set", "b0=1").json["runs"] != runs


@pytest.mark.slow
def test_compete_sac_gets_valid_share_of_optimum(rtb, periods_directory):
    summary = rtb("compete", "--log", periods_directory, "--agent", "sac", "--set", "updates=20", "--json").json[
        "summary"
    ]
    assert 0 < summary[0]["share_of_optimum"] <= 1


@pytest.mark.parametrize("base", [".base_one", "base_two", "their_env.strategy.base_three"])
def test_compete_strategy_with_imported_base_class_loads(rtb, periods_directory, tmp_path, monkeypatch, base):
    monkeypatch.syspath_prepend(tmp_path / "nowhere")  # so that sys.path is restored afterwards
    directory = tmp_path / "their_env" / "strategy"
    directory.mkdir(parents=True)
    (directory / f"{base.rpartition('.')[2]}.py").write_text(BASE_CLASS)
    (directory / "player.py").write_text(STRATEGY.format(base=base))
    name = f"{directory / 'player.py'}:PlayerBiddingStrategy"
    output = rtb("compete", "--log", periods_directory, "--agent", name).out
    assert "shows PlayerBiddingStrategy the prices of lost auctions" in output
    assert "only `rtb compete`" in rtb("replay", "--campaign", "2997", "--agent", name, fails=True).err


def test_compete_single_day_and_seed_declares_no_winner(rtb, periods_directory):
    output = rtb("compete", "--log", periods_directory, "--agent", "const,rand", "--days", 1, "--seeds", 1).out
    assert "give no interval" in output and "wins" not in output


def test_compete_output_linked_to_strategy_file_fails(rtb, tmp_path):
    (tmp_path / "player.py").write_text(BASE_CLASS + STRATEGY.partition("BaseBiddingStrategy\n")[2])
    (tmp_path / "runs.csv").hardlink_to(tmp_path / "player.py")
    name = f"{tmp_path / 'player.py'}:PlayerBiddingStrategy"
    assert (
        "an input of"
        in rtb("compete", "--agent", name, *SMALL_MARKET_ARGS, "--csv", tmp_path / "runs.csv", fails=True).err
    )


def test_compete_invalid_options_fail_with_message(rtb, periods_directory):
    def get_error(*args):
        return rtb("compete", *args, fails=True).err

    assert "--agent" in get_error()
    assert "none to repeat" in get_error("--agent", "logged")
    assert "unknown agent" in get_error("--agent", "plannr")
    assert "--uncapped names pid" in get_error("--agent", "lin", "--uncapped", "pid")
    assert "--auctions must be" in get_error("--agent", "lin", "--auctions", 3)
    assert "--log replaces" in get_error("--agent", "lin", "--log", periods_directory, "--seed", 1)
    assert "--dynamics blocks is for" in get_error("--agent", "lin", "--log", periods_directory, "--dynamics", "blocks")
    assert "at least two periods" in get_error("--agent", "lin", "--log", periods_directory / "period-7.csv")
    assert "--days must be from 1 to 2" in get_error("--agent", "lin", "--log", periods_directory, "--days", 3)
    assert "an input of this command" in get_error(
        "--agent", "lin", "--log", periods_directory, "--csv", periods_directory / "period-7.csv"
    )
