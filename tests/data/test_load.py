import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import pytest
from click.testing import CliRunner

from cli.commands.data import data
from rtbcore.data import import_campaign, load_campaign
from rtbcore.utils.errors import InputError

PRICES = [row * 37 % 100 for row in range(100)]


@pytest.fixture(autouse=True)
def write_sample_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("whole.txt").write_text("".join(f"{int(i < 3)} {PRICES[i]} 0.01\n" for i in range(100)))
    Path("cents.txt").write_text("1 0.25 0.5\n0 700 0.1\n")
    Path("info.json").write_text('{"imp_train": 10, "clk_train": 2, "cost_train": 16}')


def run_data_command(*args):
    result = CliRunner().invoke(data, args, catch_exceptions=False)
    assert result.exit_code == 0
    return result


@pytest.mark.parametrize(
    ("split", "rows"), [(None, 50), (0.29, 29), ("0.57", 57), ("2/3", 66), (Fraction(999, 1000), 99)]
)
def test_split_fraction_is_exact_for_files_and_stored_logs(split, rows):
    import_campaign("whole.txt")
    for campaign in (load_campaign(log="whole.txt", split=split), load_campaign("whole", split=split)):
        assert campaign.train.price.tolist() == PRICES[:rows]
        assert campaign.test.price.tolist() == PRICES[rows:]


@pytest.mark.parametrize(
    ("train", "test", "costs"),
    [
        ("whole.txt", "cents.txt", (495_000, 70_025)),
        ("cents.txt", "whole.txt", (70_025, 495_000)),
        ("info.json", "cents.txt", (1_600, 70_025)),
    ],
)
def test_splits_with_different_scales_get_common_scale(train, test, costs):
    import_campaign(train=train, test=test, name="pair")
    for campaign in (load_campaign(train=train, test=test), load_campaign("pair")):
        assert (campaign.train.cost, campaign.test.cost) == costs
        assert campaign.train.scale == campaign.test.scale == 100


def test_load_without_train_returns_test_log_only():
    import_campaign(test="whole.txt")
    for campaign in (load_campaign(test="whole.txt"), load_campaign("whole")):
        assert (campaign.train, len(campaign.test)) == (None, 100)


def test_stored_campaign_takes_precedence_over_synthetic_one():
    assert load_campaign("2997").source == "simulated"
    import_campaign("whole.txt", name="2997")
    assert (load_campaign("2997").source, len(load_campaign("2997", source="real").test)) == ("real", 50)
    assert len(load_campaign("2997", source="simulated").test) == 156_063


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "name the data"),
        ({"name": "2997", "log": "whole.txt"}, "`name=CAMPAIGN` and `log=`"),
        ({"test": "whole.txt", "log": "whole.txt"}, "give only one"),
        ({"train": "whole.txt"}, "`train=` needs `test=`"),
        ({"log": "whole.txt", "source": "real"}, "`source=` goes with `name=CAMPAIGN`"),
        ({"name": "2997", "source": "fake"}, "real or simulated"),
        ({"name": "2997", "source": "real"}, "no real data for campaign 2997"),
        ({"name": "pair", "source": "simulated"}, "no synthetic campaign 'pair'"),
        ({"name": "../x"}, "unknown campaign.*pair, 1458, .*3476"),
        ({"name": "pair", "split": 0.5}, "its own test log"),
        ({"name": "2997", "split": 0.5}, "leave `split=` out"),
        ({"test": "whole.txt", "split": 0.5}, "leave `split=` out"),
        ({"log": "whole.txt", "split": 0.001}, "none of its 100 auctions"),
        *[
            ({"log": "whole.txt", "split": split}, "between 0 and 1")
            for split in (0, 1, -0.5, "nan", "1/0", "0,5", "1e-999999999")
        ],
    ],
)
def test_load_campaign_with_invalid_options_raises(options, message):
    import_campaign(train="info.json", test="whole.txt", name="pair")
    with pytest.raises(InputError, match=message) as error:
        load_campaign(**options)
    assert "--" not in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "name the data: --campaign NAME, --train FILE with --test FILE, or --log FILE"),
        ("--campaign 2997 --test whole.txt", "--campaign NAME and --train/--test each name the data"),
        (
            "--campaign 2997 --per-impression",
            "--max-bad-rows, --drop and --keep go with files",
        ),
        ("--campaign whole.txt", "a file goes with --log"),
        ("--log whole.txt --split 0.001", "--split 1/1000 leaves none"),
    ],
)
def test_command_error_names_flags(rtb, options, message):
    assert message in rtb("replay", "--agent", "lin", *options.split(), fails=True).err


def test_list_command_for_damaged_campaign_names_force_flag(rtb, home):
    import_campaign("whole.txt")
    (home / "campaigns/whole/entry.json").write_text("{")
    assert "import it again with --force" in rtb("data", "list", "--json").json[0]["problem"]


@pytest.mark.parametrize("path", ["3358.theta.txt", "test.theta_3358.txt", "3358/test.theta.txt"])
def test_import_without_name_derives_it_from_path(path):
    Path(path).parent.mkdir(exist_ok=True)
    assert import_campaign(Path("whole.txt").rename(path)).name == "3358"


def test_list_command_reflects_import_and_remove():
    assert "4,950" in run_data_command("import", "whole.txt").stdout
    run_data_command("import", "--train", "info.json", "--test", "cents.txt", "--name", "3358")
    listed = json.loads(run_data_command("list", "--json").stdout)
    assert listed[:2] == [
        {
            "name": "3358",
            "source": "real",
            "train": {"auctions": 10, "clicks": 2, "cost": 16},
            "test": {"auctions": 2, "clicks": 1, "cost": 700.25},
            "has_pctr": True,
        },
        {
            "name": "whole",
            "source": "real",
            "train": {"auctions": 100, "clicks": 3, "cost": 4950},
            "test": None,
            "has_pctr": True,
        },
    ]
    assert [row["source"] for row in listed[2:]] == ["simulated"] * 8
    run_data_command("remove", "3358")
    assert "3358 simulated test 300,928 260 34,159,766" in " ".join(run_data_command("list").stdout.split())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["import"], "name the data"),
        (["import", "whole.txt", "--test", "cents.txt"], "not both"),
        (["import", "info.json"], "no auctions to replay"),
        (["import", "absent.txt"], "absent.txt: cannot be read"),
        (["remove", "3358"], "synthetic campaign .* cannot be removed"),
    ],
)
def test_invalid_data_command_creates_no_store(home, args, message):
    with pytest.raises(InputError, match=message):
        run_data_command(*args)
    assert not home.exists()


@pytest.mark.slow
def test_heavy_libraries_are_imported_lazily():
    import_campaign("whole.txt")
    script = """
import sys, cli.commands.data
assert not {"numpy", "rich", "rtbcore"} & set(sys.modules)
from rtbcore.data import load_campaign
load_campaign("2997"), load_campaign("whole")
assert not {"pandas", "pyarrow"} & set(sys.modules)
load_campaign(log="whole.txt")
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
