"""HTML reports: a single file with no scripts, and with figures and downloads embedded as data URLs."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from cli.views.export import to_csv
from cli.views.text import Table, escape_control_characters

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# The browser runs no script and fetches nothing, even if user-supplied text injects markup.
CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1c1c; background: white }
body { max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { font-size: 1rem; margin: 2rem 0 .4rem } p { margin: .25rem 0 }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap; border-bottom: 1px solid #e3e3e3 }
th:first-child, td:first-child { text-align: left } th { border-bottom-color: #888 }
header { margin: 1rem 0; padding: .6rem 1rem; background: #f2f6fb } header p:first-child { font-weight: 600 }
figure { margin: 2rem 0 } img { max-width: 100%; display: block } a { font-size: .85rem; color: #1558b0 }
"""


def _escape_html(text: str) -> str:
    return escape(escape_control_characters(text))


def _make_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_page(heading: str, subtitle: str, parts: Iterable[str]) -> str:
    """Render a page from the HTML fragments `parts`. The window title is `heading` followed by `subtitle`."""
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}">',
            f"<title>{_escape_html(heading)}: {_escape_html(subtitle)}</title><style>{STYLE}</style>",
            f"<h1>{_escape_html(heading)}</h1>",
            *parts,
            "</html>",
        ]
    )


def render_paragraphs(*lines: str) -> str:
    """Render each of `lines` as a paragraph."""
    return "".join(f"<p>{_escape_html(line)}</p>" for line in lines)


def render_summary(lines: Sequence[str]) -> str:
    """Render `lines` as the highlighted block that opens a report, or nothing if there are none."""
    return f"<header>{render_paragraphs(*lines)}</header>" if lines else ""


def render_table(table: Table) -> str:
    """Render `table` under its title."""

    def render_row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{_escape_html(cell)}</{tag}>" for cell in cells) + "</tr>"

    rows = render_row(table.headers, "th") + "".join(render_row(cells, "td") for cells in table.rows)
    return f"<h2>{_escape_html(table.title)}</h2><div><table>{rows}</table></div>"


def render_figure(figure: Figure, name: str) -> str:
    """Render `figure` as an image, with a link that saves it as `name`.svg."""
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    url = _make_data_url("image/svg+xml", svg.getvalue())
    image = f'<img alt="{_escape_html(figure.get_suptitle())}" src="{url}">'
    link = f'<a download="{name}.svg" href="{url}">Save as SVG</a>'
    return f"<figure>{image}{link}</figure>"


def render_download(frame: pd.DataFrame, name: str) -> str:
    """Render a link that saves `frame` as `name`.csv."""
    url = _make_data_url("text/csv", to_csv(frame).encode())
    return f'<p><a download="{name}.csv" href="{url}">Save the {name} as CSV</a></p>'
