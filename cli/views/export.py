"""Export of tables, reports and figures to files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rtbcore.utils.files import File, write_atomically

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

TABLE_SUFFIXES = (".csv", ".parquet")
HTML_SUFFIXES = (".html", ".htm")
IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
DPI = 130  # sharp at the width of a laptop's screen
FORMULA_PREFIXES = tuple("=+-@\t\r\n")  # a spreadsheet evaluates a cell with such a prefix


def has_suffix(path: File, suffixes: Sequence[str]) -> bool:
    """Return whether `path` has one of `suffixes`, ignoring case."""
    return Path(path).suffix.lower() in suffixes


def write_table(frame: pd.DataFrame, path: File) -> None:
    """Write `frame` to `path` as CSV or Parquet, depending on the suffix."""
    with write_atomically(path) as temporary_path:
        if has_suffix(path, [".parquet"]):
            _serialize_params(frame).to_parquet(temporary_path, index=False)
        else:
            to_csv(frame, temporary_path)


def to_csv(frame: pd.DataFrame, path: Path | None = None) -> Any:
    """Write `frame` to `path` as CSV, escaped against formula injection. Return the CSV if `path` is None."""
    frame = _serialize_params(frame)
    text_columns = frame.select_dtypes(exclude=["number", "bool"])
    frame = frame.assign(**{name: text_columns[name].map(_escape_formula) for name in text_columns})
    return frame.to_csv(path, index=False)


def write_text(text: str, path: File) -> None:
    """Write `text` to `path` in UTF-8."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def write_figure(figure: Figure, path: File) -> None:
    """Write `figure` to `path` as PNG, SVG or PDF, depending on the suffix."""
    import matplotlib

    file_format = Path(path).suffix.lower().removeprefix(".")
    # Publishers reject PDFs with Type 3 fonts, which are Matplotlib's default. Type 42 is TrueType.
    with write_atomically(path) as temporary_path, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(temporary_path, format=file_format, dpi=DPI)


def _serialize_params(frame: pd.DataFrame) -> pd.DataFrame:
    """Serialize the `params` column of `frame` as JSON, since its keys differ between agents."""
    return frame.assign(params=frame["params"].map(json.dumps)) if "params" in frame else frame


def _escape_formula(cell: Any) -> Any:
    """Prefix `cell` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULA_PREFIXES):
        return "'" + cell
    return cell
