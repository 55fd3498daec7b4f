import inspect
import io
import warnings

from bidders import Planner
from rtbcore import figures, replay
from rtbcore.figures.common import create_panels
from tests import reference


def test_figure_with_japanese_text_uses_installed_fallback_font(monkeypatch, caplog):
    # STIXGeneral ships with Matplotlib, and has this one Japanese glyph.
    monkeypatch.setattr(inspect.getmodule(create_panels), "EAST_ASIAN_FONTS", ("Not Installed", "STIXGeneral"))
    figure, (axes,) = create_panels("の", 1, height=1)
    axes.set_yticks([0, 1], ["ad", "ad の"])
    with warnings.catch_warnings(record=True, action="always") as glyph_warnings:
        figure.savefig(io.BytesIO(), format="png")
    assert not glyph_warnings
    assert not caplog.records


def test_episodes_figure_with_narrow_lambda_range_has_distinct_labels(tmp_path):
    result = replay(reference.make_random_campaign(), Planner())
    figure = figures.episodes(result)
    figure.savefig(tmp_path / "episodes.svg")
    labels = [label.get_text() for label in figure.axes[2].get_yticklabels(which="both") if label.get_text()]
    assert len(set(labels)) == len(labels) > 2
    assert figure.get_layout_engine() is not None  # for a later change of the figure
