"""Reprs, tables and figures from Python."""

import inspect
import io
from dataclasses import replace

import numpy as np
import pytest

from bidders import Lin, Planner, Rand
from rtbcore import InputError, figures, replay, sweep
from rtbcore.data import import_campaign, load_pctr_models
from rtbcore.envs.bidding import BiddingEnv
from rtbcore.envs.vector import BiddingVectorEnv
from rtbcore.figures.runs import plot_mean_learning_curves
from rtbcore.studies import Study, compare
from rtbcore.studies.records import build_record

MARKUP_NAME = "<b>$x$\n"


@pytest.fixture(scope="module")
def study(campaigns):
    named = [replace(campaigns[0], name=MARKUP_NAME), campaigns[1]]
    return Study.run(named, {"lin": Lin(), MARKUP_NAME: Rand(), "planner": Planner()}, ["1/8", "1/32"], seeds=2)


@pytest.fixture(scope="module")
def result(campaigns):
    return replay(replace(campaigns[0], name=MARKUP_NAME), Lin(), trace=True)


def test_repr_with_markup_in_names_is_one_line_and_escaped(study, result):
    for instance in (study, result):
        assert len(repr(instance)) < 200
        assert "\n" not in repr(instance)
        assert "SIMULATED" in repr(instance)
        assert "<b>" not in instance._repr_html_()
        assert "&lt;b&gt;" in instance._repr_html_()
        assert "SIMULATED" in instance._repr_html_()


def test_summary_frame_is_flat_and_matches_summary_rows(study):
    frame = study.summary().set_index("agent")
    assert not frame.map(lambda cell: isinstance(cell, list | dict)).any(axis=None)
    row = next(row for row in study.summary_rows() if row["agent"] == "planner")
    bounds = frame.loc["planner", ["versus_share_of_optimum_low", "versus_share_of_optimum_high"]]
    assert bounds.tolist() == row["versus_baseline"]["share_of_optimum_interval"]
    assert frame.loc["planner", "versus_runs_won"] == row["versus_baseline"]["runs_won"]


@pytest.mark.slow
def test_figures_with_selected_runs_plot_their_data(study, result, campaigns):
    run = next(run for run in study.runs if (run["campaign"], run["budget_label"]) == ("c1", "1/8"))
    value_lines = figures.episodes(study, "c1", "1/8").axes[1].lines
    assert value_lines[0].get_ydata()[-1] == pytest.approx(run["value"])
    clicks_line = figures.episodes({"mine": result}).axes[3].lines[0]
    assert np.array_equal(clicks_line.get_ydata(), result.episodes["clicks"].cumsum())
    assert "SIMULATED" in figures.sweep(sweep(campaigns[0])).get_suptitle()
    pdf = io.BytesIO()
    figures.summary(study).savefig(pdf, format="pdf")
    assert pdf.getvalue().startswith(b"%PDF")


def test_figure_without_required_data_raises(study, result):
    with pytest.raises(InputError, match="it has 1/8, 1/32"):
        figures.episodes(study, budget="1/2")
    with pytest.raises(InputError, match="learning curve"):
        figures.learning(study)
    with pytest.raises(InputError, match="daily"):
        figures.days(result)


def test_compare_signature_matches_study_run():
    assert inspect.signature(compare).parameters == inspect.signature(Study.run).parameters


@pytest.mark.parametrize(
    ("function", "option"),
    [(import_campaign, "force"), (load_pctr_models, "split"), (BiddingEnv, "budget"), (BiddingVectorEnv, "reward")],
)
def test_signature_of_wrapper_lists_forwarded_options(function, option):
    parameters = inspect.signature(function).parameters
    assert option in parameters
    assert "options" not in parameters


def test_learning_curve_in_legacy_unit_is_not_plotted(result):
    agent = Lin()
    agent.learning_curve = [(0, 0.5), (10, 0.9)]
    record = build_record(replace(result, agent=agent))
    assert plot_mean_learning_curves([record], "").axes[0].lines[0].get_ydata().tolist() == [0.5, 0.9]
    del record["detail"]["curve_share_of"]
    assert plot_mean_learning_curves([record], "") is None
