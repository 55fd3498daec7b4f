import re
import subprocess
import sys

import pytest

RESULT_KEYS = (
    "campaign source agent protocol seed params auctions impressions clicks cost budget spend ecpc ecpi win_rate"
)
RESULT_KEYS += " ctr cpm value optimum share_of_optimum"


@pytest.mark.slow
def test_replay_sac_on_synthetic_campaign_prints_baselines(rtb):
    run = rtb("replay", "--campaign", "3358", "--agent", "sac", "--set", "updates=300")
    title, headers = run.out[run.out.index("Campaign") :].splitlines()[:2]
    assert "3358" in title
    assert "SIMULATED" in title
    assert headers.split() == ["sac", "lin", "(baseline)", "planner", "optimum"]
    assert "rtb data" in run.err


def test_replay_prefers_stored_campaign_to_synthetic(rtb, log_file):
    args = "replay", "--campaign", "2997", "--agent", "LIN", "--json"
    simulated = rtb(*args).json
    assert set(RESULT_KEYS.split()) <= set(simulated)
    assert (simulated["source"], simulated["auctions"], simulated["budget"]) == ("simulated", 156_063, 307_335)
    assert "no real data" in rtb(*args, "--source", "real", fails=True).err
    rtb("data", "import", log_file, "--name", "2997")
    assert [rtb(*args).json[key] for key in ("source", "auctions")] == ["real", 3000]
    assert rtb(*args, "--source", "simulated").json == simulated


def test_replay_options_appear_in_result(rtb, log_file):
    options = "--set", "b0=12.5", "--budget-money", "3.5", "--split", "0.25", "--protocol", "paper", "--json"
    document = rtb("replay", "--log", log_file, "--agent", "lin", *options).json
    assert [document[key] for key in ("params", "budget", "auctions", "protocol")] == [
        {"b0": 12.5},
        3500,
        4500,
        "paper",
    ]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--agent nope", "unknown agent 'nope'"),
        ("", "name an agent"),
        ("--agent lin --budget 0", "positive"),
        ("--agent lin --budget 1/8 --budget-money 5", "not both"),
        ("--agent lin --protocol x", "unknown protocol"),
        ("--agent lin --set b0", "KEY=VALUE"),
        ("--agent lin --set b=1", "parameters of lin are .*b0"),
        ("--agent lin --set b0=x", "not a valid float"),
        ("--agent lin --set b0=nan", "above 0"),
        ("--agent lin --set b0=-1", "above 0"),
        ("--agent sac --set updates=1.5", "not a valid int"),
        ("--agent sac --set formula=cubic", "one of linear"),
        ("--agent lin --campaign 3358", "one --campaign or one --log"),
    ],
)
def test_replay_invalid_option_fails_with_message(rtb, log_file, args, message):
    assert re.search(message, rtb("replay", "--log", log_file, *args.split(), fails=True).err)


def test_replay_invalid_data_fails_with_message(rtb, tmp_path):
    path = tmp_path / "bad.txt"
    assert "bad.txt" in rtb("replay", "--log", path, "--agent", "lin", fails=True).err
    path.write_text("0 5 0.1\n0 -5 0.1\n")
    assert "line 2" in rtb("replay", "--log", path, "--agent", "lin", fails=True).err
    assert "unknown campaign" in rtb("replay", "--campaign", "1", "--agent", "lin", fails=True).err


def test_replay_file_name_with_markup_is_escaped(rtb, log_file):
    path = log_file.rename(log_file.with_name("[bold]\x1b[2J.txt"))
    assert "[bold]\\x1b[2J.txt" in rtb("replay", "--log", path, "--agent", "lin").out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "absent_modules"),
    [
        ("import rtbcore, bidders, learners", "torch pandas pyarrow gymnasium matplotlib rich"),
        ("from cli.main import rtb; rtb(['--help'], standalone_mode=False)", "numpy"),
        (
            "from cli.main import rtb; rtb('replay --campaign 2997 --agent lin'.split(), standalone_mode=False)",
            "torch pandas pyarrow",
        ),
    ],
)
def test_startup_does_not_import_unused_libraries(code, absent_modules):
    check = f"import sys; assert not (loaded := set(sys.modules) & set({absent_modules!r}.split())), loaded"
    subprocess.run([sys.executable, "-c", f"{code}\n{check}"], check=True, capture_output=True)


def test_titles_of_user_files_omit_source_label(rtb, log_file, tmp_path):
    assert "Campaign auctions.txt, protocol whole" in rtb("replay", "--log", log_file, "--agent", "lin").out
    assert not re.search(r"\breal\b", rtb("data", "import", log_file, "--name", "mine").out)
    (tmp_path / "ads.csv").write_text("ad,impressions,clicks\na,1000,10\nb,1000,30\n")
    assert not re.search(r"real data|Ads of ads.csv \(", rtb("ads", "--log", tmp_path / "ads.csv").out)
