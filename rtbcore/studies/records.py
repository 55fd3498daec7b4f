"""The record that a study keeps of each run. Records are JSON-serializable and stored unchanged."""

import base64
from typing import Any, NotRequired, TypedDict

import numpy as np

from rtbcore.auction.rules import LOST
from rtbcore.backtest.result import Result
from rtbcore.model.log import Log
from rtbcore.model.money import to_money
from rtbcore.protocols.budget import ADVERTISER_BUDGET_LABEL, Budget

LOGGED_AGENT = "logged"  # identifies it in stored records that lack `is_logged`


class RunDetail(TypedDict):
    """Data for the intervals and the report. Per-episode lists are summed over the flights."""

    auctions: list[float]
    clicks: list[float] | None  # None if the log has no click column
    cost: list[float]  # in the log's own unit
    value: list[float]
    lam: list[float]  # the median over the flights
    flights: int
    dates: NotRequired[list[str]]  # under `daily`, those of the first and the last flight
    end_times: NotRequired[list[int]]  # see `Result.end_times`
    curve: list[tuple[int, float]]  # a learner's learning curve
    curve_share_of: NotRequired[str]  # with a curve: "optimum", or "best fixed lambda" in an early run
    known_spend: NotRequired[float]  # on a bid log: the money spent on auctions whose click is known
    is_logged: NotRequired[bool]  # set for the agent logged, whose label in a study may differ
    won: NotRequired[str]  # see `get_won_clicks`
    earned: NotRequired[str]  # see `get_won_revenue`


class Record(TypedDict):
    """A finished run. A worker fills in the first two fields, and the study the others."""

    result: dict[str, Any]  # from `Result.to_dict`
    detail: RunDetail
    made_by: NotRequired[dict[str, Any]]  # all inputs that determine the result
    draws: NotRequired[bool]  # whether the agent is stochastic


def build_record(result: Result, test: Log | None = None) -> Record:
    """Build the record of `result`. The won clicks are included only given the `test` log and a trace."""
    episodes = result.episodes

    def sum_over_flights(field: str) -> np.ndarray:
        return episodes[field].sum(axis=0).astype(float)

    detail: RunDetail = {
        "auctions": sum_over_flights("auctions").tolist(),
        "clicks": sum_over_flights("clicks").tolist() if result.has_clicks else None,
        "cost": (sum_over_flights("cost") / result.scale).tolist(),
        "value": sum_over_flights("value").tolist(),
        "lam": (np.median(episodes["lam"], axis=0) * result.scale).tolist(),
        "flights": len(episodes),
        "curve": getattr(result.agent, "learning_curve", []),
    }
    if detail["curve"]:
        detail["curve_share_of"] = "optimum"
    if dates := result.dates:
        detail["dates"] = [dates[0], dates[-1]]
    if result.end_times is not None:
        detail["end_times"] = result.end_times.tolist()
    if result.known_clicks:
        detail["known_spend"] = to_money(result.known_clicks.cost, result.scale)
    if result.agent.is_logging_policy:
        detail["is_logged"] = True
    if test is not None and result.trace is not None:
        detail["won"] = _encode_mask(result.trace.paid[test.click.view(bool)] != LOST)
        if test.revenue is not None:
            detail["earned"] = _encode_mask(result.trace.paid[test.revenue > 0] != LOST)
    return {"result": result.to_dict(), "detail": detail}


def is_logged_baseline(record: Record) -> bool:
    """Return whether `record` is a run of the agent logged on a bid log."""
    result, detail = record["result"], record["detail"]
    is_bid_log = "known_spend" in detail or bool(result.get("value_range"))
    return is_bid_log and detail.get("is_logged", result["agent"] == LOGGED_AGENT)


def has_own_budget(record: Record) -> bool:
    """Return whether `record`, a run on a bid log, has the log's own budget: the share 1, or the advertiser's."""
    label = record["result"]["budget_label"]
    return label == ADVERTISER_BUDGET_LABEL or (not record["made_by"]["money"] and Budget.share(label).amount == 1)


def get_won_clicks(record: Record) -> np.ndarray:
    """Return a 0/1 mask of the test log's clicks that `record` won, zero-padded to a multiple of 8."""
    return _decode_mask(record["detail"]["won"])


def get_won_revenue(record: Record, test: Log) -> np.ndarray:
    """Return the revenue that `record` won in each auction of `test` that has revenue, or 0 where it lost."""
    assert test.revenue is not None
    amounts = test.revenue[test.revenue > 0]
    return amounts * _decode_mask(record["detail"]["earned"])[: len(amounts)]


def _encode_mask(mask: np.ndarray) -> str:
    return base64.b64encode(np.packbits(mask).tobytes()).decode()


def _decode_mask(text: str) -> np.ndarray:
    return np.unpackbits(np.frombuffer(base64.b64decode(text), np.uint8))
