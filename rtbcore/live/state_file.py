"""The file of a saved `Live`: a NumPy archive of one JSON record and some arrays, with no pickle.

The record's spend, bids and clock are independent of the agent, whose state is a `Snapshot`.
"""

import hashlib
import json
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.auction.rules import Rules
from rtbcore.auction.totals import Totals
from rtbcore.live.config import LiveConfig, Train
from rtbcore.live.migration import migrate_record
from rtbcore.live.pending_bids import WON, Bid
from rtbcore.live.scheduler import ClosedDay, SchedulerState
from rtbcore.live.session import Session
from rtbcore.live.snapshot import SCALARS, Snapshot
from rtbcore.model.log import Log
from rtbcore.protocols.days import Span
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File, expand_home, normalize_json, write_atomically

FORMAT = "rtb live state"
FORMAT_VERSION = 2
HASH_CHUNK_ROWS = 1 << 20  # so that a long log is not copied whole

# For each stored object, the attribute name by stored key.
CONFIG_KEYS = {
    "budget": "budget",
    "auctions": "auctions",
    "until_end": "until_end",
    "end": "end",
    "seed": "seed",
    "timeout": "timeout",
    "remember_wins": "remember_wins",
    "remember_losses": "remember_losses",
}
PROTOCOL_KEYS = {
    "name": "name",
    "episodes": "episodes",
    "flight_auctions": "flight_auctions",
    "budget_from_test": "budget_from_test",
    "daily": "daily",
    "timezone": "timezone",
    "carry_over": "carry_over",
    "floors": "floors",
    "max_cpc": "max_cpc",
    "delay": "delay",
    "min_roas": "min_roas",
    "auction_is_chosen": "auction_is_chosen",
}
RULES_KEYS = {"ties_win": "ties_win", "cut": "cut", "truncate": "truncate", "cap": "cap", "first_price": "first_price"}
TOTALS_KEYS = {"impressions": "impressions", "clicks": "clicks", "cost": "cost", "value": "value"}
SCHEDULER_KEYS = {
    "budget": "budget",
    "budget_left": "budget_left",
    "carried_over": "carried_over",
    "period": "period",
    "request_count": "request_count",
    "start_time": "start_time",
    "edges": "edges",
}
CLOSED_DAY_KEYS = {"period": "period", "carried_over": "carried_over", "cost": "cost", "total_cost": "total_cost"}
CLOCK_KEYS = {
    "now": "now",
    "elapsed": "elapsed",
    "votes_for": "votes_for",
    "votes_against": "votes_against",
    "jump_start": "jump_start",
    "jump_end": "jump_end",
    "jump_length": "jump_length",
    "votes_before_jump": "votes_before_jump",
    "is_ordered": "is_ordered",
    "wall_offset": "wall_offset",
}
COUNT_KEYS = {"timed_out": "timed_out", "late_wins": "late_wins", "repeated": "repeated", "unknown": "unknown"}
BID_KEYS = {
    "id": "id",
    "time": "time",
    "pctr": "pctr",
    "offer": "offer",
    "hold": "hold",
    "period": "period",
    "status": "status",
    "clicked": "clicked",
    "win_time": "win_time",
}
UNREPORTED_KEYS = {
    "offers": "offers",
    "curve": "curve",
    "period_start": "period_start",
    "costs": "costs",
    "weighted_delays": "weighted_delays",
    "decayed_exposure": "decayed_exposure",
    "total_cost": "total_cost",
    "identified_wins": "identified_wins",
    "identified_cost": "identified_cost",
    "identified_value": "identified_value",
    "identified_offers": "identified_offers",
    "last_win_time": "last_win_time",
    "last_decay": "last_decay",
}
SESSION_KEYS = {
    "reserve": "reserve",
    "timed_out_at_reserve": "timed_out_at_reserve",
    "open_pctr": "open_pctr",
    "open_bids": "open_bids",
    "open_hold": "open_hold",
}


class SavedState(NamedTuple):
    """The contents of a file. `arrays` are those of the record's snapshot."""

    record: dict[str, Any]
    arrays: list[np.ndarray]


def describe_agent(agent: Agent) -> dict[str, Any]:
    """Return what identifies an `agent` before it is fitted: its class, its scalar parameters and its policy."""
    params = {name: value for name, value in agent.params().items() if isinstance(value, (*SCALARS, np.number))}
    weights = getattr(agent, "weights", None)
    policy = _hash_columns([(layer, np.float32) for layer in weights]) if agent.trains and weights else None
    return {"class": type(agent).__name__, "params": normalize_json(params), "policy": policy}


def describe_train(train: Train) -> dict[str, Any]:
    """Return what identifies the training log `train`, independently of its columns' types."""
    if train is None:
        return {"auctions": 0}
    description: dict[str, Any] = {"auctions": int(train.auctions), "scale": int(train.scale)}
    if not isinstance(train, Log):
        return description | {"clicks": int(train.clicks), "cost": int(train.cost)}
    columns = [(train.pctr, np.float32), (train.price, np.int64), (train.click, np.uint8), (train.time, np.int64)]
    return description | {"rows": _hash_columns(columns), "features": sorted(train.features)}


def select_saved_features(state: SavedState, train: Train) -> Train:
    """Return `train` without the features that the agent in `state` was not fitted on."""
    if not isinstance(train, Log):
        return train
    saved_names = state.record["train"].get("features", train.features)
    if train.features.keys() <= set(saved_names):
        return train
    return replace(train, features={name: train.features[name] for name in train.features if name in saved_names})


def find_model_change(state: SavedState, agent: dict[str, Any], train: dict[str, Any]) -> str | None:
    """Return how the descriptions `agent` and `train` differ from those of `state`, or None if they are equal."""
    saved = state.record["agent"]
    if saved["class"] != agent["class"]:
        return f"by another agent: {saved['class']}, not {agent['class']}"
    for name, value in saved["params"].items():
        given = agent["params"].get(name, value)  # A later release may have removed it.
        if given != value:
            return f"by another agent: its {name} was {value!r}, not {given!r}"
    if saved["policy"] != agent["policy"]:
        return "by another agent: its policy had other weights"
    for name, value in state.record["train"].items():
        if train.get(name) != value:
            return f"with another training log: the two differ in their {name}"
    return None


def capture_state(session: Session, agent: dict[str, Any], train: dict[str, Any]) -> SavedState:
    """Return a copy of `session` that later bids do not change. `agent` and `train` are their descriptions."""
    bids = session.bids
    config = session.config
    protocol = config.protocol
    state = session.scheduler.get_state()
    requests = {bid.id: bid.request for bid in bids.by_id.values() if bid.request is not None}
    snapshot = Snapshot.capture([session.scheduler, session.open_requests, requests], session.agent)
    max_bid = None if protocol.max_bid is None else str(protocol.max_bid)
    record = {
        "format": FORMAT,
        "version": FORMAT_VERSION,
        "agent": agent,
        "train": train,
        "value_unit": session.task.value_unit,
        "config": _encode(config, CONFIG_KEYS) | {"span": config.span},
        "protocol": _encode(protocol, PROTOCOL_KEYS) | {"max_bid": max_bid},
        "rules": _encode(protocol.rules, RULES_KEYS),
        "won": _encode(state.won, TOTALS_KEYS),
        "scheduler": _encode(state, SCHEDULER_KEYS) | {"episodes": [state.episodes.start, state.episodes.stop]},
        "closed_days": [_encode(day, CLOSED_DAY_KEYS) | {"start": start} for start, day in state.closed_days.items()],
        "clock": _encode(session.clock, CLOCK_KEYS),
        "counts": _encode(bids.counts, COUNT_KEYS),
        "bids": _encode_bids(bids.by_id.values()),
        "sampled_bids": [_encode_bids(sample.values()) for sample in bids.samples],
        "timed_out_ticks": bids.timed_out,
        "next_expiry": bids.next_expiry,
        "unreported": _encode(session.unreported, UNREPORTED_KEYS),
        "session": _encode(session, SESSION_KEYS),
        "snapshot": {"tree": snapshot.tree, "checksums": snapshot.checksums},
    }
    return SavedState(record, snapshot.arrays)


def write_state(path: File, state: SavedState) -> None:
    """Write `state` to `path` atomically."""
    text = json.dumps(state.record, default=lambda number: number.item())
    arrays: dict[str, Any] = {f"memory.{index}": array for index, array in enumerate(state.arrays)}
    with write_atomically(path) as temporary, temporary.open("wb") as file:
        np.savez(file, record=np.frombuffer(text.encode(), np.uint8), **arrays)


def read_state(path: File) -> SavedState:
    """Read `path` in the current format. Raise `InputError` if it is missing, damaged, foreign or too new."""
    if not expand_home(path).is_file():
        raise InputError(f"{path}: no such file")
    try:
        with zipfile.ZipFile(expand_home(path)) as archive:
            if archive.testzip():
                raise InputError("a checksum does not match")
            record = json.loads(np.lib.format.read_array(archive.open("record.npy")).tobytes())
            array_count = sum(name.startswith("memory.") for name in archive.namelist())
            arrays = [np.lib.format.read_array(archive.open(f"memory.{index}.npy")) for index in range(array_count)]
        version = record["version"] if record["format"] == FORMAT else None
    except Exception as error:  # A damaged archive can raise almost any exception.
        raise InputError(f"{path} is damaged, or was not written by Live.save ({error})") from error
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} is a live state of format version {version}, and this rtb reads up to {FORMAT_VERSION}: upgrade"
        )
    return SavedState(migrate_record(record, arrays), arrays)


def decode_config(state: SavedState) -> LiveConfig:
    """Return the configuration in `state`."""
    config, protocol = state.record["config"], state.record["protocol"]
    return LiveConfig(
        **_decode(config, CONFIG_KEYS),
        span=config["span"] and Span(*config["span"]),
        protocol=Protocol(
            **_decode(protocol, PROTOCOL_KEYS),
            rules=Rules(**_decode(state.record["rules"], RULES_KEYS)),
            max_bid=None if protocol["max_bid"] is None else Fraction(protocol["max_bid"]),
        ),
    )


def restore_spend(state: SavedState, session: Session) -> SchedulerState:
    """Give a new `session` the clock and the bids of `state`, and return the progress for its scheduler."""
    record = state.record
    bids = session.bids
    unreported = session.unreported
    _restore_attributes(session.clock, record["clock"], CLOCK_KEYS)
    _restore_attributes(bids.counts, record["counts"], COUNT_KEYS)
    _restore_attributes(unreported, record["unreported"], UNREPORTED_KEYS)
    _restore_attributes(session, record["session"], SESSION_KEYS)
    unreported.curve = np.array(unreported.curve)
    unreported.decayed_exposure = np.array(unreported.decayed_exposure)
    if isinstance(session.open_bids, list):
        session.open_pctr = np.array(session.open_pctr, np.float32)
        session.open_bids = np.array(session.open_bids)

    # Values are multiples of the value unit, which depends on the training log.
    value_factor = (record.get("value_unit", session.task.value_unit) or 1) / (session.task.value_unit or 1)
    unreported.identified_value *= value_factor
    if session.open_bids is not None:
        session.open_pctr *= value_factor
    bids.by_id = _decode_bids(record["bids"], value_factor)
    bids.samples[: len(record["sampled_bids"])] = [
        _decode_bids(level, value_factor) for level in record["sampled_bids"]
    ]
    bids.recent.extend(bid for bid in bids.by_id.values() if bid.status != WON)
    bids.wins.extend(sorted((bid for bid in bids.by_id.values() if bid.status == WON), key=lambda bid: bid.win_time))
    bids.timed_out = record["timed_out_ticks"]
    bids.next_expiry = record["next_expiry"]
    bids.set_period(record["scheduler"]["period"])

    won = Totals(**_decode(record["won"], TOTALS_KEYS))
    return SchedulerState(
        **_decode(record["scheduler"], SCHEDULER_KEYS),
        won=won._replace(value=won.value * value_factor),
        episodes=range(*record["scheduler"]["episodes"]),
        closed_days={day["start"]: ClosedDay(**_decode(day, CLOSED_DAY_KEYS)) for day in record["closed_days"]},
    )


def restore_agent(state: SavedState, session: Session) -> None:
    """Give `session` the agent's state, or raise `SnapshotMismatchError`."""
    snapshot = Snapshot(state.record["snapshot"]["tree"], state.arrays, state.record["snapshot"]["checksums"])
    _, session.open_requests, requests = snapshot.restore([session.scheduler], session.agent)
    for id, request in requests.items():
        session.bids.by_id[id].request = request


def _encode(source: Any, keys: dict[str, str]) -> dict[str, Any]:
    values = {key: getattr(source, name) for key, name in keys.items()}
    sequences = {key: value for key, value in values.items() if isinstance(value, list | np.ndarray)}
    return values | {key: np.asarray(value).tolist() for key, value in sequences.items()}


def _decode(saved: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {keys[key]: value for key, value in saved.items() if key in keys}


def _restore_attributes(target: Any, saved: dict[str, Any], keys: dict[str, str]) -> None:
    for name, value in _decode(saved, keys).items():
        setattr(target, name, value)


def _encode_bids(bids: Iterable[Bid]) -> dict[str, list[Any]]:
    return {key: [getattr(bid, name) for bid in bids] for key, name in BID_KEYS.items()}


def _decode_bids(saved: dict[str, list[Any]], value_factor: float) -> dict[Any, Bid]:
    columns = saved | {"pctr": [pctr * value_factor for pctr in saved["pctr"]]}
    return dict(zip(saved["id"], map(Bid, *(columns[key] for key in BID_KEYS)), strict=True))


def _hash_columns(columns: list[tuple[Any, Any]]) -> str:
    hasher = hashlib.sha256()
    for column, dtype in columns:
        for start in range(0, 0 if column is None else len(column), HASH_CHUNK_ROWS):
            hasher.update(column[start : start + HASH_CHUNK_ROWS].astype(dtype).tobytes())
    return hasher.hexdigest()
