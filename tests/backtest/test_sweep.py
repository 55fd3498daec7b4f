from dataclasses import replace
from itertools import combinations

import pandas as pd
import pytest

from bidders import Ortb1
from rtbcore import Budget, figures, make_protocol, replay, sweep
from rtbcore.utils.files import normalize_json
from tests import reference


@pytest.mark.parametrize("protocol", ["whole", "rlb"])
def test_sweep_rows_match_replays(protocol):
    campaign = reference.make_random_campaign(rows=4500)
    frame = sweep(campaign, [3e-5, 1e-4], ["1/64", 0.25], "ortb1", protocol=protocol)
    assert len(frame) == 4
    for row in normalize_json(frame.to_dict("records")):
        expected = replay(campaign, Ortb1(lam=row["lam"]), row["budget_label"], protocol).to_dict()
        shared = row.keys() & expected.keys()
        assert {key: row[key] for key in shared} == pytest.approx({key: expected[key] for key in shared})


def test_sweep_pair_without_wins_has_zero_overrun():
    campaign = reference.make_random_campaign(rows=500)
    campaign = replace(campaign, test=replace(campaign.test, price=campaign.test.price + 1))
    capped = make_protocol(max_cpc=1)
    (row,) = sweep(campaign, [1e6], [Budget.money(5)], "ortb1", protocol=capped).to_dict("records")
    result = replay(campaign, Ortb1(lam=1e6), Budget.money(5), capped)
    assert (row["impressions"], row["cpc_overrun"], row["budget"]) == (0, 0, 5000)
    assert (result["impressions"], result["cpc_overrun"], result["budget"]) == (0, 0, 5000)


def test_sweep_command_writes_table_csv_and_plot(rtb, log_file, tmp_path):
    log = log_file.rename(tmp_path / "=1+$x$.txt")
    args = "sweep", "--log", log, "--budget", "1/64,1/8"
    run = rtb(*args, "--out", tmp_path / "a.csv", "--plot", tmp_path / "a.svg")
    pairs, budgets, _ = run.out.split("\n\n")
    for table in (pairs, budgets):
        assert [line.split()[0] for line in table.splitlines()[3:]] == ["1/64", "1/8"]
    frame = pd.read_csv(tmp_path / "a.csv")
    assert (len(frame), frame["campaign"][0]) == (400, "'=1+$x$.txt")
    assert frame["share_of_optimum"].max() > 0.98
    assert "Campaign =1+$x$.txt, protocol" in (tmp_path / "a.svg").read_text()
    rows = rtb(*args, "--lambdas", "1e-5:1e-3:3", "--json").json
    assert [row["lam"] for row in rows] == pytest.approx([1e-5, 1e-4, 1e-3] * 2)


@pytest.mark.parametrize("lambdas", ["1:2", "0:1:5", "2:1:5", "1:2:0", "1:2:1e12", "a:b:c", "1:2:2.5"])
def test_sweep_command_invalid_lambdas_fails(rtb, log_file, lambdas):
    assert "LOW:HIGH:COUNT" in rtb("sweep", "--log", log_file, "--lambdas", lambdas, fails=True).err


def test_sweep_command_output_equal_to_input_fails(rtb, log_file):
    log = log_file.rename(log_file.with_suffix(".csv"))
    assert "is an input" in rtb("sweep", "--log", log, "--out", log, fails=True).err


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), [(2e-5, 9e-5), (4e-5, 4e-4), (1e-4, 1.01e-4), (1e-4, 1e-4), (1e-12, 1)])
def test_sweep_plot_lambda_labels_do_not_overlap(low, high):
    figure = figures.sweep(sweep(reference.make_random_campaign(rows=4500), sorted({low, high})))
    figure.draw_without_rendering()
    for axes in figure.axes:
        left, right = axes.get_xlim()
        labels = [label for label in axes.get_xticklabels(which="both") if label.get_text()]
        label_boxes = [label.get_window_extent() for label in labels if left <= label.get_position()[0] <= right]
        assert label_boxes
        assert not any(one.overlaps(other) for one, other in combinations(label_boxes, 2))
