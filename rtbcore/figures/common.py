"""Shared plotting code (panels, line styles, text escaping), and the figures of a sweep and of training."""

from __future__ import annotations

import io
import math
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text

from rtbcore.utils.display import LOG_EXHAUSTED_LABEL, escape_control_characters

if TYPE_CHECKING:
    import pandas as pd

# Matplotlib's cycle has ten colours, so the last five agents reuse them with dashed lines.
SOLID_AGENTS = ["planner", "sac", "lin", "dqn", "pid", "bslb", "rlb", "cmdp", "drlb", "ortb1"]
DASHED_AGENTS = ["ortb2", "mcpc", "ss-mdp", "const", "rand"]
MIN_WIDTH = 7  # inches, so that a title fits above a single panel
TITLE_HEIGHT = 0.5  # inches
MAX_LEGEND_ENTRIES = 12  # as many as fit beside a panel
MAX_COLORMAP_VALUE = 0.85  # the upper limit in viridis, whose yellow end is hard to see on white
# Matplotlib's default font has no CJK glyphs. These fonts ship with Linux, macOS or Windows.
EAST_ASIAN_FONTS = (
    "Noto Sans CJK JP",
    "Droid Sans Fallback",
    "Hiragino Sans",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Yu Gothic",
    "Malgun Gothic",
)


class NotebookFigure(Figure):
    """A figure that renders in a notebook without pyplot, and has fallback fonts for CJK text."""

    def draw(self, renderer: RendererBase) -> None:
        self._add_fallback_fonts()
        super().draw(renderer)

    def _add_fallback_fonts(self) -> None:
        for text in self.findobj(Text):
            if any(unicodedata.east_asian_width(character) in ("W", "F") for character in text.get_text()):
                _add_east_asian_fonts(text)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        """Save the figure. It is laid out first, since Matplotlib would draw it twice if it had a layout engine."""
        engine = self.get_layout_engine()
        if engine is None:
            return super().savefig(*args, **kwargs)
        self._add_fallback_fonts()
        engine.execute(self)
        with matplotlib.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            self.set_layout_engine(None)
        try:
            return super().savefig(*args, **kwargs)
        finally:
            self.set_layout_engine(engine)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def _add_east_asian_fonts(text: Text) -> None:
    """Append the installed `EAST_ASIAN_FONTS` to the fonts of `text`. Matplotlib would warn about missing ones."""
    families = text.get_fontfamily()
    installed = fontManager.get_font_names()
    text.set_fontfamily([*families, *(font for font in EAST_ASIAN_FONTS if font in installed and font not in families)])


def escape_text(text: str) -> str:
    """Escape control characters in `text`, and dollar signs, which Matplotlib would parse as mathtext."""
    return escape_control_characters(text).replace("$", r"\$")


def get_line_style(agent: str, agents_plotted: Iterable[str] = ()) -> dict[str, Any]:
    """Return the colour and line style of `agent`. A built-in agent has the same style in every figure.

    Any other agent gets a colour that the built-in agents in `agents_plotted`, all those plotted, do not use.
    """
    if agent in SOLID_AGENTS:
        return {"color": f"C{SOLID_AGENTS.index(agent)}", "linestyle": "-"}
    if agent in DASHED_AGENTS:
        return {"color": f"C{DASHED_AGENTS.index(agent)}", "linestyle": "--"}
    all_agents = {agent, *agents_plotted}
    custom_agents = sorted(all_agents.difference(SOLID_AGENTS, DASHED_AGENTS))
    used_colours = {get_line_style(built_in)["color"] for built_in in all_agents.difference(custom_agents)}
    colours_unused_first = sorted((f"C{index}" for index in range(len(SOLID_AGENTS))), key=used_colours.__contains__)
    return {"color": colours_unused_first[custom_agents.index(agent) % len(colours_unused_first)], "linestyle": "-."}


def create_panels(
    title: str, count: int, columns: int = 3, width: float = 4.2, height: float = 3.2
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `count` empty panels of `width` × `height` inches, in at most `columns` columns."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = NotebookFigure(
        figsize=(max(width * columns, MIN_WIDTH), height * rows + TITLE_HEIGHT), layout="constrained"
    )
    figure.suptitle(escape_text(title), wrap=True)
    all_axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    return figure, all_axes


def label_empty_click_panel(axes: Axes) -> None:
    """Label `axes` "clicks unknown" if none of its lines has a finite point, as when the log has no click column."""
    if not any(np.isfinite(line.get_xydata()).all(axis=1).any() for line in axes.lines):
        axes.text(0.5, 0.5, "clicks unknown", ha="center", transform=axes.transAxes)
        axes.set_axis_off()


def plot_sweep(frame: pd.DataFrame, title: str) -> Figure:
    """Plot value, clicks and spend in `frame` against λ, with a line per budget and a marker at its best λ."""
    figure, (value_axes, clicks_axes, spend_axes) = create_panels(title, 3)
    by_metric = {"value": value_axes, "clicks": clicks_axes, "spend": spend_axes}
    budgets = list(frame.groupby("budget_label", sort=False))
    colours = matplotlib.colormaps["viridis"](np.linspace(0, MAX_COLORMAP_VALUE, len(budgets)))
    legend_step = math.ceil(len(budgets) / MAX_LEGEND_ENTRIES)
    for index, (budget, rows) in enumerate(budgets):
        name = f"{budget} ({LOG_EXHAUSTED_LABEL})" if rows["log_ran_out"].any() else str(budget)
        label = escape_text(name) if index % legend_step == 0 else None
        for metric, axes in by_metric.items():
            axes.plot(rows["lam"], rows[metric], color=colours[index], label=label)
        best = rows[rows["best"]]
        value_axes.plot(best["lam"], best["value"], "o", color=colours[index], markersize=4)
    for metric, axes in by_metric.items():
        axes.update_datalim([(frame["lam"].min(), 0)], updatey=False)  # A log scale needs a finite point.
        axes.set(xscale="log", xlabel="λ (a higher one bids less)", ylabel=metric)
        _label_lambdas(axes, frame["lam"].min(), frame["lam"].max())
    label_empty_click_panel(clicks_axes)
    figure.legend(*value_axes.get_legend_handles_labels(), title="budget", loc="outside right center", frameon=False)
    return figure


def _label_lambdas(axes: Axes, low: float, high: float) -> None:
    """Label the powers of ten in [`low`, `high`], or if fewer than two, the ends and the middle, to avoid overlaps."""
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    powers_of_ten = math.floor(math.log10(high)) - math.ceil(math.log10(low)) + 1
    if powers_of_ten < 2:
        lams = np.geomspace(low, high, 3) if low < high else [low]
        axes.set_xticks(lams, [f"{lam:.2e}" for lam in lams])


def plot_learning_curves(
    curves: Mapping[str, Sequence[tuple[int, float]]], title: str, agents_plotted: Collection[str] = ()
) -> Figure:
    """Plot each learner's (updates, share of the optimum) in `curves`. See `get_line_style` for `agents_plotted`."""
    figure, (axes,) = create_panels(title, 1)
    for agent, curve in curves.items():
        updates, shares = zip(*curve, strict=True)
        axes.plot(
            updates, shares, marker=".", label=escape_text(agent), **get_line_style(agent, agents_plotted or curves)
        )
    axes.set(xlabel="updates", ylabel="share of the optimum\non held-out rows")
    axes.legend(frameon=False)
    return figure
