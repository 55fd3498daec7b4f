import runpy
from dataclasses import replace

import numpy as np
import pytest

from bidders import Pid, Planner
from rtbcore import Campaign, check_agent, replay
from tests import EXAMPLES, reference


@pytest.mark.slow
def test_cold_start_miscalibrated_segments_recovers_most_lost_clicks():
    calibrated, rng = reference.make_random_campaign(rows=200_000), np.random.default_rng(5)

    def miscalibrate(log):
        segment = rng.integers(1, 5, len(log), np.uint32)
        pctr_factors = np.array([0, 0.2, 0.5, 1, 2], np.float32)
        return replace(log, pctr=np.minimum(log.pctr * pctr_factors[segment], 1), features={"segment": segment})

    campaign = Campaign("x", miscalibrate(calibrated.train), miscalibrate(calibrated.test))
    uncorrected, corrected = (replay(campaign, agent, "1/8") for agent in (Planner(), Planner(cold_start="segment")))
    oracle_clicks = replay(calibrated, Planner(), "1/8")["clicks"]
    assert oracle_clicks - corrected["clicks"] < (oracle_clicks - uncorrected["clicks"]) / 3
    assert corrected["share_of_budget"] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("agent", [Planner(cold_start="segment"), Pid(cold_start="segment", lookalike="bid")])
def test_check_agent_with_cold_start_passes(agent):
    check_agent(agent)


@pytest.mark.slow
def test_cold_start_command_and_example_report_it(rtb, monkeypatch, capsys):
    args = "replay", "--campaign", "2997", "--agent", "planner", "--set"
    assert rtb(*args, "cold_start=usertag", "--json").json["params"] == {"cold_start": "usertag"}
    assert "have usertag" in rtb(*args, "cold_start=site", fails=True).err
    monkeypatch.setattr("sys.argv", ["", "3"])
    runpy.run_path(str(EXAMPLES / "cold_start.py"))
    assert capsys.readouterr().out.count("with cold start") == 3
