"""The tables and the report of `rtb compete`."""

from typing import Any

from cli.views import report
from cli.views.text import Table, format_estimate, format_number, format_percent, print_lines, print_tables
from rtbcore.competition import Standings
from rtbcore.intervals import MIN_SIGN_FLIP_COUNT

LEGEND = (
    "A score is the expected conversions, less a penalty where they cost more than the advertiser's target.",
    "The optimum is the best score that the advertiser could have had against the bids that its rivals made.",
)


def print_standings(standings: Standings) -> None:
    """Print the table of `standings`, the verdict and the legend."""
    summary = standings.summary_rows()
    print_tables([_build_main_table(standings, summary)])
    print_lines(*_format_notes(standings, summary))


def render_page(standings: Standings) -> str:
    """Render the HTML report of `standings`."""
    from rtbcore import figures  # lazy: loads Matplotlib

    summary = standings.summary_rows()
    parts = [
        report.render_table(_build_main_table(standings, summary)),
        report.render_paragraphs(*_format_notes(standings, summary)),
        report.render_figure(figures.competition(standings), "day"),
        report.render_table(_build_daily_table(standings, summary)),
        report.render_download(standings.frame(), "runs"),
    ]
    return report.render_page("Competition of bidders", standings.title, parts)


def _build_main_table(standings: Standings, summary: list[dict[str, Any]]) -> Table:
    headers = ["agent", "share of optimum", "gap to the best", "score", "budget spent", "penalty"]
    rows = [
        [
            row["agent"] if row["has_target"] else f"{row['agent']} (no cap)",
            format_estimate(format_percent, row["share_of_optimum"], row["interval"]),
            format_estimate(_format_points, row["gap"], row["gap_interval"], separator=" to ")
            if row["verdict"]
            else "",
            format_number(row["score"]),
            format_percent(row["share_spent"], 0),
            format_percent(row["share_lost_to_target"], 0),
        ]
        for row in summary
    ]
    return Table(standings.title, headers, rows)


def _format_points(gap: float) -> str:
    return f"{100 * gap:+.1f}"


def _build_daily_table(standings: Standings, summary: list[dict[str, Any]]) -> Table:
    shares = standings.frame().astype({"share_of_optimum": float}).groupby(["day", "agent"])["share_of_optimum"].mean()
    agents = [row["agent"] for row in summary]
    rows = [[str(day), *(format_percent(shares[day, agent]) for agent in agents)] for day in standings.days]
    return Table("Share of the optimum on each SIMULATED day", ["day", *agents], rows)


def _format_notes(standings: Standings, summary: list[dict[str, Any]]) -> list[str]:
    lines = [*_format_verdict(summary), *LEGEND]
    if summary[0]["interval"]:
        scope = "days and seeds" if len(standings.days) >= MIN_SIGN_FLIP_COUNT else "seeds, on the days played only"
        lines.append(f"Metrics are means over advertisers. Brackets show 95% intervals for further {scope}.")
    agent_count = len(standings.agents)
    if standings.seeds % agent_count:
        lines.append(f"Only with a multiple of {agent_count} seeds does each agent bid for every advertiser every day.")
    if standings.strategies:
        lines.append(
            f"AuctionNet's interface shows {', '.join(standings.strategies)} the prices of lost auctions too, "
            "which our agents never see."
        )
    return lines


def _format_verdict(summary: list[dict[str, Any]]) -> list[str]:
    best, *others = summary
    if not others:
        return []
    if best["interval"] is None:
        return [f"{best['agent']} leads, but one day and one seed give no interval to rule out sampling error."]
    tied_agents = [row["agent"] for row in others if row["verdict"] == "unclear"]
    if not tied_agents:
        return [f"{best['agent']} wins."]
    return [f"{best['agent']} leads, but on these days is indistinguishable from {', '.join(tied_agents)}."]
