"""Reads the info.json that published bidding code ships in place of a training log."""

import json
from typing import Any

import numpy as np

from rtbcore.data.logs.options import MONEY
from rtbcore.data.logs.units import find_tick_scale, to_ticks
from rtbcore.data.tables.schema import MAX_NUMBER, MAX_SHOWN_CHARACTERS
from rtbcore.data.tables.sources import Source, open_decompressed
from rtbcore.model.log import Summary
from rtbcore.utils.errors import InputError

MAX_BYTES = 2**22  # real ones have a few kB, and JSON is parsed whole


def parse_summary(path: Source, per_impression: bool) -> Summary:
    """Return the checked totals of the info.json at `path`, with the cost in ticks."""
    info = _read_json_object(path)
    auctions = _get_count(info, "imp_train")
    clicks = _get_count(info, "clk_train")
    if auctions == 0 or clicks > auctions:
        raise InputError(f"imp_train is {auctions}, but must be positive and at least clk_train ({clicks})")
    cost = np.array([_get_amount(info, "cost_train")], float)
    scale, factor = find_tick_scale([cost], per_impression)
    # With prices per impression, the histogram's bins would be 1,000 wide.
    price_counts = None if per_impression else _get_histogram(info, "price_counter_train")
    return Summary(auctions, clicks, int(to_ticks(cost, scale, factor)[0]), price_counts, scale)


def _read_json_object(path: Source) -> dict[str, Any]:
    with open_decompressed(path) as file:
        text = file.read(MAX_BYTES)
    if len(text) >= MAX_BYTES:
        raise InputError(f"a summary must be under {MAX_BYTES // 2**20} MiB")
    if not text.strip():
        raise InputError("the file is empty")
    try:
        info = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not valid JSON: {error}") from None
    if not isinstance(info, dict):
        raise InputError("expected a JSON object with imp_train, clk_train and cost_train")
    return info


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value <= MAX_NUMBER  # `isinstance` would take true and false


def _is_count(value: Any) -> bool:
    return _is_amount(value) and value % 1 == 0


def _get_amount(info: dict[str, Any], key: str) -> float:
    if key not in info:
        raise InputError(f"the summary has no {key}")
    if not _is_amount(info[key]):
        raise InputError(f"{key} is {json.dumps(info[key])[:MAX_SHOWN_CHARACTERS]}, but must be {MONEY.rule}")
    return info[key]


def _get_count(info: dict[str, Any], key: str) -> int:
    value = _get_amount(info, key)
    if not _is_count(value):
        raise InputError(f"{key} is {value}, but must be a whole number")
    return int(value)


def _get_histogram(info: dict[str, Any], key: str) -> np.ndarray | None:
    counts = info.get(key)
    if counts is None:
        return None
    if not isinstance(counts, list) or not all(map(_is_count, counts)) or not any(counts):
        raise InputError(f"{key} must list the number of auctions at each price from 0, and not all zeros")
    return np.array(counts, np.int64)
