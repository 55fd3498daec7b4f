"""The state of an agent and its episode runner, as a JSON tree and arrays.

An object of our own packages stores the attributes that its class lists in `SAVED_FIELDS`, a mapping from stored key to
attribute name. Fitting determines all its other attributes. The keys are part of the live state's format, as are those
of `RECORDS` and the order of the fields of any other named tuple or structured array.

An object of a user's agent modules stores all its attributes, so it needs no code to be saved. Any other object is
*kept*: restoring leaves what the target has in its position. Restoring imports nothing.
"""

import functools
import sys
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Self

import numpy as np

from rtbcore.agents.base import Agent
from rtbcore.agents.state import Episode, Flight, Outcomes, State
from rtbcore.auction.totals import Totals
from rtbcore.engine.ledger import EpisodeOutcome
from rtbcore.model.log import Tags
from rtbcore.model.requests import Requests

OWN_PACKAGES = ("rtbcore", "bidders", "learners")
SCALARS = (type(None), bool, int, float, str)
COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
MAPPINGS = {cls.__name__: cls for cls in (dict, defaultdict, OrderedDict, Counter)}
MISSING = object()  # a part that the target lacks

# The immutable types, by stored name, with the stored key of each constructor argument.
RECORDS: dict[str, tuple[type, str]] = {
    "totals": (Totals, "impressions clicks cost value"),
    "flight": (Flight, "auctions episodes budget start end"),
    "episode": (Episode, "lam auctions start end"),
    "episode_outcome": (EpisodeOutcome, "lam pctr won batches unreported"),
    "outcomes": (Outcomes, "requests bids won paid clicks click_known"),
    "requests": (Requests, "pctr features time floor lookalike logged_bid"),
    "tags": (Tags, "offsets values"),
    "state": (
        State,
        "flight t budget_left auctions_left time lam pctr impressions clicks cost value total_cost total_value "
        "reported pending lookalike next_pctr",
    ),
}
RECORD_NAMES = {cls: name for name, (cls, _) in RECORDS.items()}


class SnapshotMismatchError(Exception):
    """A snapshot cannot be restored into its target."""


@dataclass
class Snapshot:
    """A copy of an object's state.

    Attributes:
        tree: A scalar, or a node: a dictionary with a `kind`, a `number` by which other nodes refer to it, and parts.
        arrays: Those that the nodes refer to by index.
        checksums: By name, those of the user's modules whose objects it holds.
    """

    tree: Any = None
    arrays: list[np.ndarray] = field(default_factory=list)
    checksums: dict[str, int] = field(default_factory=dict)

    @classmethod
    def capture(cls, root: Any, agent: Agent) -> Self:
        """Copy the state of `root`, which contains `agent`."""
        snapshot = cls()
        snapshot.tree = _Encoder(snapshot, agent).encode(root)
        return snapshot

    def restore(self, target: Any, agent: Agent) -> Any:
        """Return the copied root, reusing and updating the objects of `target`, which contains `agent`."""
        for module, checksum in self.checksums.items():
            if compute_source_checksum(module) != checksum:
                raise SnapshotMismatchError(f"the source of the module {module} has changed")
        return _Decoder(self, agent).decode(self.tree, target)


@functools.cache
def compute_source_checksum(module_name: str) -> int:
    """Return the CRC of a loaded module's source. If it changes, attributes may have other names or meanings."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    return zlib.crc32(Path(file).read_bytes()) if file and Path(file).is_file() else 0


def is_own_module(module_name: str) -> bool:
    """Return whether `module_name` belongs to rtb."""
    return module_name.partition(".")[0] in OWN_PACKAGES


def iterate_nodes(tree: Any) -> Iterator[dict[str, Any]]:
    """Yield each node of `tree`, children first."""
    if isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from iterate_nodes(part)
        if isinstance(tree, dict) and isinstance(tree.get("kind"), str) and isinstance(tree.get("number"), int):
            yield tree


def _is_user_class(cls: type, agent: Agent) -> bool:
    agent_modules = (base.__module__ for base in type(agent).__mro__ if issubclass(base, Agent))
    return not is_own_module(cls.__module__) and cls.__module__ in agent_modules


def _get_class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _get_attributes(value: Any) -> dict[str, Any]:
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    in_slots = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return getattr(value, "__dict__", {}) | in_slots


def _require_target(target: Any) -> Any:
    if target is MISSING or target is None:
        raise SnapshotMismatchError("the agent holds an object that cannot be stored and that `fit` does not create")
    return target


class _Encoder:
    def __init__(self, snapshot: Snapshot, agent: Agent) -> None:
        self.snapshot = snapshot
        self.agent = agent
        self.encoded: dict[int, tuple[int, Any]] = {}  # by `id`: the node's number, and the value to keep it alive

    def encode(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) in self.encoded:
            return {"kind": "same", "number": self.encoded[id(value)][0]}
        number = len(self.encoded)
        self.encoded[id(value)] = (number, value)
        return {"number": number} | self._encode_parts(value)

    def _encode_parts(self, value: Any) -> dict[str, Any]:
        cls = type(value)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.snapshot.arrays.append(np.array(value))
            index = len(self.snapshot.arrays) - 1
            if isinstance(value, np.generic):
                return {"kind": "numpy scalar", "at": index}
            return {"kind": "array", "at": index, "writeable": value.flags.writeable}
        if cls in COLLECTIONS.values():
            return {"kind": cls.__name__, "items": [self.encode(item) for item in value]}
        if cls is deque:
            return {"kind": "deque", "items": [self.encode(item) for item in value], "maxlen": value.maxlen}
        if cls in MAPPINGS.values():
            pairs = [[self.encode(key), self.encode(item)] for key, item in value.items()]
            factory = self.encode(getattr(value, "default_factory", None))
            return {"kind": cls.__name__, "pairs": pairs, "factory": factory}
        if cls is range:
            return {"kind": "range", "items": [value.start, value.stop, value.step]}
        if cls is np.random.Generator:
            return {"kind": "generator", "state": self.encode(value.bit_generator.state)}
        if name := RECORD_NAMES.get(cls):
            keys = RECORDS[name][1].split()  # without `Requests.first_price`, since `Live` refuses a mixed log
            items = value if isinstance(value, tuple) else [getattr(value, key) for key in keys]
            fields = dict(zip(keys, map(self.encode, items), strict=True))
            return {"kind": "record", "type": name, "fields": fields}
        return self._encode_object(value)

    def _encode_object(self, value: Any) -> dict[str, Any]:
        cls = type(value)
        is_users = _is_user_class(cls, self.agent)
        if is_users:
            modules = (base.__module__ for base in cls.__mro__ if _is_user_class(base, self.agent))
            self.snapshot.checksums |= {module: compute_source_checksum(module) for module in modules}
        elif not (is_own_module(cls.__module__) and (hasattr(cls, "SAVED_FIELDS") or isinstance(value, tuple))):
            return {"kind": "kept"}
        if isinstance(value, Enum):
            return {"kind": "enum", "class": _get_class_name(cls), "name": value.name}
        if isinstance(value, tuple):
            return {"kind": "named tuple", "class": _get_class_name(cls), "items": list(map(self.encode, value))}

        saved_fields = getattr(cls, "SAVED_FIELDS", {})
        fields = {key: self.encode(getattr(value, name)) for key, name in saved_fields.items() if hasattr(value, name)}
        if not is_users:
            return {"kind": "object", "fields": fields}
        others = {name: part for name, part in _get_attributes(value).items() if name not in saved_fields.values()}
        attributes = {name: self.encode(part) for name, part in others.items()}
        return {"kind": "object", "fields": fields, "class": _get_class_name(cls), "attributes": attributes}


class _Decoder:
    def __init__(self, snapshot: Snapshot, agent: Agent) -> None:
        self.arrays = snapshot.arrays
        self.agent = agent
        self.nodes = {node["number"]: node for node in iterate_nodes(snapshot.tree) if node["kind"] != "same"}
        self.decoded: dict[int, Any] = {}  # by number
        self.reused: set[int] = set()  # the `id`s of the target's objects

    def decode(self, node: Any, target: Any) -> Any:
        if not isinstance(node, dict):
            return node
        number = node["number"]
        if number not in self.decoded:
            self.decoded[number] = target  # for a container that contains itself
            self.decoded[number] = self._build(self.nodes[number], target)
        return _require_target(self.decoded[number])

    def _build(self, node: dict[str, Any], target: Any) -> Any:
        kind = node["kind"]
        if kind in COLLECTIONS:
            return COLLECTIONS[kind](self._decode_items(node, target))
        if kind in MAPPINGS:
            return self._decode_mapping(node, target)
        match kind:
            case "array":
                array = self.arrays[node["at"]]
                is_structured = array.dtype.names and isinstance(target, np.ndarray) and target.dtype.names
                array = array.astype(target.dtype if is_structured else array.dtype)  # Fields match by position.
                array.flags.writeable = node["writeable"]  # Numba would compile again for the other flag.
                return array
            case "numpy scalar":
                return self.arrays[node["at"]].copy()[()]
            case "deque":
                return deque(self._decode_items(node, target), node["maxlen"])
            case "range":
                return range(*node["items"])
            case "generator":
                generator = target if isinstance(target, np.random.Generator) else np.random.default_rng()
                generator.bit_generator.state = self.decode(node["state"], MISSING)
                return generator
            case "record":
                cls, keys = RECORDS[node["type"]]
                return cls(
                    *(self.decode(node["fields"][key], MISSING) for key in keys.split() if key in node["fields"])
                )
            case "enum":
                return self._find_class(node, target).__members__[node["name"]]
            case "named tuple":
                has_same_fields = len(getattr(target, "_fields", ())) == len(node["items"])
                is_own = has_same_fields and is_own_module(type(target).__module__)
                cls = type(target) if is_own else self._find_class(node, target)
                return tuple.__new__(cls, self._decode_items(node, target))
            case "object":
                return self._decode_object(node, target)
        return target

    def _decode_items(self, node: dict[str, Any], target: Any) -> list[Any]:
        targets = dict(enumerate(target)) if isinstance(target, list | tuple | deque) else {}
        return [self.decode(item, targets.get(index, MISSING)) for index, item in enumerate(node["items"])]

    def _decode_mapping(self, node: dict[str, Any], target: Any) -> Any:
        targets = target if isinstance(target, dict) else {}
        mapping: dict[Any, Any] = MAPPINGS[node["kind"]]()
        for key_node, item in node["pairs"]:
            key = self.decode(key_node, MISSING)
            mapping[key] = self.decode(item, targets.get(key, MISSING))
        if isinstance(mapping, defaultdict):
            mapping.default_factory = self.decode(node["factory"], getattr(target, "default_factory", MISSING))
        return mapping

    def _decode_object(self, node: dict[str, Any], target: Any) -> Any:
        if "class" in node:
            cls = self._find_class(node, target)
            if type(target) is not cls or id(target) in self.reused:
                target = object.__new__(cls)
            self.reused.add(id(target))
        self.decoded[node["number"]] = _require_target(target)  # Its parts may refer back to it.
        saved_fields = getattr(target, "SAVED_FIELDS", {})
        parts = {name: node["fields"][key] for key, name in saved_fields.items() if key in node["fields"]}
        for name, part in (node.get("attributes", {}) | parts).items():
            object.__setattr__(target, name, self.decode(part, getattr(target, name, MISSING)))
        return target

    def _find_class(self, node: dict[str, Any], target: Any) -> Any:
        if _get_class_name(type(target)) == node["class"]:
            return type(target)
        module, _, path = node["class"].partition(":")
        found: Any = sys.modules.get(module)
        for name in path.split("."):
            found = getattr(found, "__dict__", {}).get(name)
        is_class = isinstance(found, type)
        if not (is_class and (_is_user_class(found, self.agent) or is_own_module(module) and issubclass(found, tuple))):
            raise SnapshotMismatchError(f"the class {node['class']} is unknown")
        return found
