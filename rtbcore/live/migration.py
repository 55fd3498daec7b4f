"""The migration of a live state's record from earlier format versions."""

import itertools
import math
from typing import Any

import numpy as np

from rtbcore.hindsight.spend_curve import SpendCurve
from rtbcore.live.snapshot import RECORDS, is_own_module, iterate_nodes
from rtbcore.pacing import cost_table, smoothing

# Version 1 stored objects by class and attribute names. A key is now the attribute's name without a leading
# underscore, except for these.
V1_RENAMED_KEYS = {
    "_unreported": "delayed_outcomes",
    "_doubt": "premium_uncertainty",
    "_pctrs_seen": "observed_pctrs",
    "_premiums_seen": "observed_premiums",
    "number_of": "segment_indices",
    "usual": "baseline",
}
V1_RECORDS = {
    "rtbcore.auction.totals:Totals": "totals",
    "rtbcore.agents.state:Flight": "flight",
    "rtbcore.agents.state:Episode": "episode",
    "rtbcore.agents.state:Outcomes": "outcomes",
    "rtbcore.agents.state:State": "state",
    "rtbcore.engine.ledger:EpisodeOutcome": "episode_outcome",
    "rtbcore.requests:Requests": "requests",
    "rtbcore.log:Tags": "tags",
}
# For each window of `SpendForecast`, the window of version 1's `MarketForecast` with the nearest decay.
V1_WINDOWS = [4, 4, 3, 2, 1]
V1_REPORTED_INDEX = 13  # of `reported` in a `State`


def migrate_record(record: dict[str, Any], arrays: list[np.ndarray]) -> dict[str, Any]:
    """Return `record` in the current format version, and append any new arrays to `arrays`.

    A key that the result leaves out keeps the value of a new `Live`.
    """
    if record["version"] > 1:
        return record
    terms, standing, clock = record["terms"], record["standing"], record["clock"]
    queues = [record["bids"][name] for name in ("wins", "losses", "recent")]
    bids = {key: [value for queue in queues for value in queue[key]] for key in queues[0]}
    now = clock["now"] or clock["in_doubt"] or 0
    episode_count = standing["end_episode"] - standing["first_episode"]
    flight_budget = standing["budget"] * episode_count // terms["protocol"]["episodes"]
    memory = record["snapshots"]["memory"]
    _migrate_v1_forecasts(memory["tree"], arrays, standing["budget"] / terms["protocol"]["episodes"])
    for node in iterate_nodes(memory["tree"]):
        _migrate_v1_node(node)
    return {
        "agent": record["agent"],
        "train": record["train"],
        "config": terms,
        "protocol": terms["protocol"],
        "rules": terms["protocol"]["rules"],
        "won": standing["won"],
        "scheduler": {
            "budget": standing["budget"],
            "budget_left": standing["budget_left"],
            "carried_over": max(standing["budget_left"] - flight_budget, 0) if standing["edges"] else 0,
            "period": standing["purse"],
            "request_count": standing["requests_seen"],
            "start_time": standing["edges"][0] if standing["edges"] and terms["until_end"] else None,
            "edges": standing["edges"],
            "episodes": [standing["first_episode"], standing["end_episode"]],
        },
        "closed_days": _read_v1_closed_days(record),
        "clock": {
            "now": clock["in_doubt"] or now,
            "elapsed": now,
            "jump_start": now,
            "jump_end": clock["in_doubt"] or 0,
            "votes_for": 1 if clock["in_doubt"] else standing["requests_seen"],
            "votes_before_jump": standing["requests_seen"],
            "is_ordered": not clock["was_fooled"],
            "wall_offset": clock["wall_offset"],
        },
        "counts": record["counts"],
        "bids": bids
        | {"period": bids["purse"], "time": [min(time, now) for time in bids["time"]], "win_time": bids["time"]},
        "sampled_bids": [],
        "timed_out_ticks": 0,
        "next_expiry": 0,
        "unreported": {"curve": [[now], [0.0]], "last_win_time": now},
        "session": {
            "open_pctr": record["open_pctr"],
            "open_bids": record["open_bids"],
            "open_hold": int(np.nansum(np.floor(record["open_bids"] or 0))),
        },
        "snapshot": {
            "tree": memory["tree"],
            "checksums": {module: crc for module, crc in memory["code"].items() if not is_own_module(module)},
        },
    }


def _read_v1_closed_days(record: dict[str, Any]) -> list[dict[str, int]]:
    """Return the day that an unconfirmed clock jump has closed, if any. Version 1 kept a second snapshot of it."""
    protocol = record["terms"]["protocol"]
    snapshot = record["snapshots"].get("before_trial")
    if not (snapshot and protocol["daily"]):
        return []
    nodes = {node["number"]: node for node in iterate_nodes(snapshot["tree"]) if node["kind"] != "same"}
    scheduler = snapshot["tree"]["fields"]
    edges, episodes, closed, episode, ledger = (
        nodes[scheduler[name]["number"]] for name in ("edges", "episodes", "_closed_episodes", "episode", "ledger")
    )
    if not edges["items"]:
        return []
    open_cost = episode["fields"]["cost"]
    flight_budget = ledger["fields"]["budget"] * len(range(*episodes["items"])) // protocol["episodes"]
    cost = flight_budget - ledger["fields"]["budget_left"] + open_cost  # Money that was carried over reduces it.
    day = {"start": edges["items"][0], "period": scheduler["purse"], "total_cost": closed["items"][2] + open_cost}
    return [day | {"carried_over": max(-cost, 0), "cost": max(cost, 0)}]


def _migrate_v1_node(node: dict[str, Any]) -> None:
    """Convert a snapshot's `node` in place, after its children."""
    class_name = node.get("class", "")
    if record_type := V1_RECORDS.get(class_name):
        values = node.pop("items") if "items" in node else node["fields"].values()
        keys = RECORDS[record_type][1].split()
        node.update(kind="record", type=record_type, fields=dict(zip(keys, values, strict=False)))
    elif node["kind"] == "object":
        attributes = node["fields"]
        node["fields"] = {V1_RENAMED_KEYS.get(name, name.lstrip("_")): part for name, part in attributes.items()}
        if class_name == "rtbcore.prices.learning:PriceLearner":
            _, _, probabilities, _, counts = attributes["model"]["fields"]["tree"]["items"]
            node["fields"] |= {"probabilities": probabilities, "counts": counts}
        if class_name == "rtbcore.engine.ledger:Ledger" and attributes["traffic"] is None:
            del node["fields"]["traffic"]  # A flight that is paced by the clock had none until its first request.
        if is_own_module(class_name.partition(":")[0]):
            del node["class"]
        else:
            node["attributes"] = attributes


def _migrate_v1_forecasts(tree: dict[str, Any], arrays: list[np.ndarray], episode_budget: float) -> None:
    """Add the fields of a `SpendForecast` to each forecast in `tree`. The old ones stay, as nodes may refer to them."""
    nodes = {node["number"]: node for node in iterate_nodes(tree) if node["kind"] != "same"}
    numbers = itertools.count(max(nodes) + 1)

    def read_node(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        node = nodes[node["number"]]
        if "fields" in node:
            return {name: read_node(part) for name, part in node["fields"].items()}
        return arrays[node["at"]] if "at" in node else [read_node(item) for item in node["items"]]

    def add_array(array: np.ndarray) -> dict[str, Any]:
        arrays.append(array)
        return {"kind": "array", "number": next(numbers), "at": len(arrays) - 1, "writeable": True}

    for node in nodes.values():
        class_name, fields = node.get("class"), node.get("fields", {})
        if class_name == "rtbcore.agents.forecast.market:MarketForecast":
            names = "training_curve", "_usual_lam", "_request_costs", "_traffic", "_prices", "_last"
            records, sums = _convert_v1_forecast({name: read_node(fields[name]) for name in names}, episode_budget)
            fields |= {"records": add_array(records), "curve_sums": add_array(sums)}
        elif class_name == "rtbcore.practice.controller:LambdaController" and fields["_prices"] is not None:
            forecast = {"kind": "object", "number": next(numbers), "class": "rtbcore.pacing.forecast:SpendForecast"}
            fields["forecast"] = forecast | {"fields": {"records": fields.pop("_plans")}}


def _convert_v1_forecast(old: dict[str, Any], episode_budget: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the `records` and `curve_sums` with the traffic curves, losses and price level of a `MarketForecast`."""
    curve, traffic = SpendCurve(*old["training_curve"]), old["_traffic"]
    max_log_lam = cost_table.compute_max_log_lambda(curve)
    log_lams = max_log_lam - cost_table.GRID_STEP * np.arange(cost_table.POINT_COUNT)

    def resample(curves: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda row: np.interp(-log_lams, old["_request_costs"]["depths"], row), -1, curves)

    training_curves = resample(traffic["_training"])
    position = cost_table.find_reference_position(training_curves[cost_table.COST], curve.price)
    table = cost_table.CostTable(max_log_lam, 0.0, np.empty(0), np.empty(0), training_curves, position)
    lam0 = np.array([old["_usual_lam"]])
    records = smoothing.create_forecasts(table, curve.price or 1, np.array([episode_budget]), lam0)

    requests, sums, _, losses = traffic["_memories"]
    sums = resample(sums[V1_WINDOWS])
    sums[:, cost_table.VALUATION_WON] /= np.exp(log_lams)  # It was the value.
    records["requests"] = requests[V1_WINDOWS]
    records["cost_curves"] = sums[:, cost_table.COST]
    records["episode_count"] = traffic["_episodes"]
    # The errors of version 1 were half as large.
    records["losses"] = 4 * losses[V1_WINDOWS]
    records["reference_errors"] = 4 * traffic["_squared_errors"]
    records["error_count"] = traffic["_errors_counted"]

    # Each window gets the shift that predicts the same cost as the Kalman filters did, at the last reported λ.
    lam = old["_last"][0][V1_REPORTED_INDEX][0] if old["_last"] else math.inf
    offset = math.log(old["_usual_lam"] / lam) if 0 < lam < math.inf else 0.0
    filters = old["_prices"]["_hypotheses"]
    weights = np.exp(filters["log_evidence"] - filters["log_evidence"].max())
    shifted = np.average(filters["steepness"] * (offset + filters["level"] + filters["swing"]), weights=weights)
    offsets = np.append(shifted, offset + cost_table.GRID_STEP * smoothing.SHIFTS)
    costs = np.interp(offsets, math.log(old["_usual_lam"]) - log_lams, sums[smoothing.LONG, cost_table.COST])
    if costs[0] > 0:
        ratios = smoothing.GROWTH_BY_SHIFT * costs[1:] / costs[0]
        episode_counts = np.minimum(records["requests"] / max(traffic["_usual_requests"], 1), traffic["_episodes"])
        records["cost"] += episode_budget * episode_counts
        records["cost_by_shift"] = records["cost"][..., None] * ratios
        records["shift"] = cost_table.invert_curve(ratios, 1.0) - smoothing.MAX_SHIFT
    return records, sums[:, cost_table.SQUARED_COST :]
