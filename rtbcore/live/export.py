"""The exported bid function: one JSON document from which a host in any language computes a request's bid.

docs/bid-function.md specifies it. Integers that may exceed 2**53 are decimal strings, and all numbers are finite.
"""

import json
import math
from typing import Any

import numpy as np

from rtbcore.agents.base import EpisodeAgent
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import Formula, compute_formula_bid
from rtbcore.data.logs.hashing import FNV_OFFSET, FNV_PRIME, GOLDEN_RATIO, feature_code, get_null_codes
from rtbcore.live.bid_kernels import encode_features
from rtbcore.prices.model import FLOOR, PCTR
from rtbcore.prices.shading import Shading
from rtbcore.prices.tree import STOP, Tree
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File, write_atomically

FORMAT = "rtb-bid-function"
VERSION = 1
TEST_VECTOR_COUNT = 200
HASH_TEST_TEXTS = ("example.com", "Example.com", " a b\t", "7", "007", "7.0", "7.50", "-07", "0", ".0", "é广", "", "NA")


def export_bid_function(path: File, agent: EpisodeAgent, task: Task) -> None:
    """Write to `path`, atomically, the bid function of `agent`, which is fitted to `task`."""
    shading = agent.shading
    if shading is not None and type(shading) is not Shading:
        raise InputError(
            f"cannot export {agent.name}: its shading is a {type(shading).__name__}, whose code a host cannot run; "
            "set it to task.shading(), or use Live"
        )
    formula = Formula() if shading else agent.resolve_formula(task)
    document = {
        "format": FORMAT,
        "version": VERSION,
        "agent": agent.name,
        "ticks_per_unit": str(task.scale),
        "ceiling": str(task.rules.cap),
        "value_unit": float(task.value_unit or 1),
        "formula": {"name": formula.name, "c": float(formula.c)},
        "hash": {
            "offset": str(FNV_OFFSET),
            "prime": str(FNV_PRIME),
            "multiplier": str(GOLDEN_RATIO),
            "null_codes": get_null_codes().tolist(),
            "test_vectors": [{"text": text, "code": feature_code(text)} for text in HASH_TEST_TEXTS],
        },
        "shading": shading and _encode_shading(shading),
        "test_vectors": _create_test_vectors(formula, shading, task),
    }
    with write_atomically(path) as temporary:
        temporary.write_text(json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n", encoding="ascii")


def _encode_shading(shading: Shading) -> dict[str, Any]:
    model, envelopes, candidates = shading.model, shading.envelopes, shading.candidates
    min_valuations = envelopes.min_valuation.reshape(-1, envelopes.width)
    bids = envelopes.bid.reshape(-1, envelopes.width)
    nodes = []
    for node in range(len(bids)):
        is_used = min_valuations[node] < math.inf
        nodes.append(
            {
                "split": _encode_split(model.tree, node),
                "bids": bids[node, is_used].tolist(),
                "thresholds": min_valuations[node, is_used][1:].tolist(),
                "win_probabilities": candidates.win_probability[node].tolist() if model.has_binding_floors else [],
            }
        )
    return {
        "has_binding_floors": model.has_binding_floors,
        "tie_margin": int(candidates.tie_margin),
        "candidate_bids": candidates.bid.tolist() if model.has_binding_floors else [],
        "nodes": nodes,
    }


def _encode_split(tree: Tree, node: int) -> dict[str, Any] | None:
    """Return the branches of `node` in `tree`, or None for a leaf."""
    branches = tree.branches
    if branches.feature[node] == STOP:
        return None
    name = tree.features[branches.feature[node]]
    indices = slice(branches.offsets[node], branches.offsets[node + 1])
    values, children = branches.value[indices], branches.node[indices].tolist()
    if branches.is_numeric[node]:
        kind = {PCTR: "pctr", FLOOR: "floor"}.get(name, "number")
        return {"kind": kind, "feature": name, "thresholds": np.nan_to_num(values[1:]).tolist(), "children": children}
    default = int(branches.default_node[node])
    return {
        "kind": "category",
        "feature": name,
        "codes": values.astype(np.int64).tolist(),
        "children": children,
        "default": None if default == STOP else default,
    }


def _create_test_vectors(formula: Formula, shading: Shading | None, task: Task) -> list[dict[str, Any]]:
    """Return random requests with their bids. They derive from the model alone, and hold no training row."""
    rng = np.random.default_rng(0)
    value_unit = task.value_unit or 1
    typical_price = shading.model.bins.median_bound if shading else 50.0
    vectors = []
    for _ in range(TEST_VECTOR_COUNT):
        inputs = _sample_tree_inputs(shading.model.tree, rng) if shading else {}
        value = float(inputs.pop(PCTR, rng.lognormal(-6, 1.5))) * value_unit
        random_floor = int(typical_price * rng.exponential()) if rng.random() < 0.5 else 0
        floor = int(inputs.pop(FLOOR, random_floor))
        lam = (value or 1e-3) / (typical_price * rng.lognormal(0.5, 1.5))
        is_first_price = bool(rng.random() < 0.9)

        pctr = float(np.float32(min(value / value_unit, 1)))
        if shading and is_first_price:
            bid = shading.shade_single_bid(pctr, encode_features(inputs) or {}, floor, pctr / (lam / value_unit))
        else:
            bid = compute_formula_bid(pctr, lam / value_unit, formula)
        ticks = min(int(bid), task.rules.cap)
        request = {"pctr": value, "lambda": lam, "floor": str(floor), "first_price": is_first_price}
        request["codes"] = {name: code for name, code in inputs.items() if isinstance(code, int)}
        request["numbers"] = {name: number for name, number in inputs.items() if isinstance(number, float)}
        vectors.append(request | {"bid": str(ticks if ticks >= floor else 0)})
    return vectors


def _sample_tree_inputs(tree: Tree, rng: np.random.Generator) -> dict[str, int | float]:
    """Return the codes and numbers of a random path through `tree`. Some are unseen or missing."""
    inputs: dict[str, int | float] = {}
    node = 0
    while (split := _encode_split(tree, node)) and rng.random() < 0.9:
        index = int(rng.integers(len(split["children"])))
        if split["kind"] == "category":
            inputs[split["feature"]] = split["codes"][index] if rng.random() < 0.8 else int(rng.integers(2**32))
        elif index and abs(threshold := split["thresholds"][index - 1]) < 2**53:
            inputs[split["feature"]] = threshold
        node = split["children"][index]
    return inputs
