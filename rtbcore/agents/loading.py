"""Loading a user's agent or AuctionNet strategy from FILE.py:NAME, and telling built-in agents from users'."""

import os
import re
import sys
import types
import zlib
from collections import defaultdict
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from rtbcore.agents.base import Agent, AuctionAgent, BatchAgent, EpisodeAgent
from rtbcore.agents.errors import AGENT_ERRORS, describe_error
from rtbcore.utils.errors import InputError

# A user's file gets a unique module name, so that a file named bidders.py does not shadow that package.
USER_MODULE_PREFIX = "rtb_agent_"
RELATIVE_IMPORT = re.compile(rb"^\s*from \.", re.MULTILINE)

_file_by_class: dict[type, Path] = {}  # the file in the spec, which may only import the class

AGENT_PACKAGES = [Path(__file__).parents[2] / name for name in ("bidders", "learners")]

# An import root is a directory on `sys.path`.
_added_roots: set[str] = set()
_evicted_modules: dict[str, dict[str, ModuleType]] = defaultdict(dict)  # by root; evicted by a name conflict


def load_agent(spec: str) -> type[Agent]:
    """Return the agent class that `spec`, of the form "FILE.py:NAME", refers to."""
    loaded_class = load_class(spec)
    if is_strategy(loaded_class):
        raise InputError(f"agent {spec} is written for AuctionNet's interface, which only `rtb compete` has")
    return loaded_class


def is_strategy(candidate: object) -> bool:
    """Return whether `candidate` is a class with the methods of AuctionNet's interface, whatever its base class."""
    if not isinstance(candidate, type) or issubclass(candidate, Agent):
        return False
    return hasattr(candidate, "bidding") and hasattr(candidate, "reset")


def load_class(spec: str) -> type:
    """Return the agent or strategy class of `spec`, "FILE.py:NAME". An unchanged file is executed once per process."""
    if spec.endswith(".py"):
        file, name = spec, ""
    else:
        file, _, name = spec.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"agent {spec}: there is no file {file or spec}")

    module = _execute_file(path, display_path=file)
    classes = {
        class_name: value
        for class_name, value in vars(module).items()
        if is_strategy(value) or isinstance(value, type) and issubclass(value, EpisodeAgent | BatchAgent | AuctionAgent)
    }
    if name not in classes:
        defined_names = [class_name for class_name, value in classes.items() if value.__module__ == module.__name__]
        choices = ", ".join(defined_names) or "none"
        raise InputError(f"agent {spec}: NAME in FILE.py:NAME must be an agent's class; {file} has {choices}")
    _file_by_class[classes[name]] = path
    return classes[name]


def restore_sibling_imports(loaded_class: type) -> None:
    """Make the sibling modules of the file of `loaded_class` importable again, after other files have been loaded."""
    if loaded_class in _file_by_class:
        _enable_sibling_imports(_file_by_class[loaded_class])


def _execute_file(path: Path, display_path: str) -> types.ModuleType:
    source = path.read_bytes()
    module_name = f"{USER_MODULE_PREFIX}{zlib.crc32(bytes(path) + source):08x}"
    if module_name in sys.modules:
        return sys.modules[module_name]

    module = types.ModuleType(module_name)
    module.__file__ = str(path)
    if RELATIVE_IMPORT.search(source):
        module.__package__ = _register_packages(path.parent, root_name=f"{module_name}_directories")
    sys.modules[module_name] = module
    _enable_sibling_imports(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except AGENT_ERRORS as error:
        del sys.modules[module_name]
        raise InputError(f"{display_path} cannot be loaded: {describe_error(error)}") from error
    return module


def is_built_in(agent: Agent) -> bool:
    """Return whether the class of `agent` ships with rtb, so that its inputs and dependencies are known.

    That is true for a saved policy, and false for a user's subclass.
    """
    file = get_source_file(agent)
    return file is not None and any(map(file.is_relative_to, AGENT_PACKAGES))


def get_source_file(agent: Agent) -> Path | None:
    """Return the file that defines the class of `agent`, or None if it was defined interactively."""
    file = getattr(sys.modules.get(type(agent).__module__), "__file__", None)
    return None if file is None else Path(file)


def _register_packages(directory: Path, root_name: str) -> str:
    """Register `directory` and its ancestors as packages under `root_name`, for relative imports; return its name."""
    name = root_name
    if directory.name:
        name = f"{_register_packages(directory.parent, root_name)}.{directory.name.replace('.', '_')}"
    package = ModuleType(name)
    package.__path__ = [str(directory)]
    sys.modules[name] = package
    return name


def _enable_sibling_imports(file: Path) -> None:
    """Make the siblings of `file` importable, after installed packages but before the siblings of earlier files.

    Two files may have siblings of the same name, as copies of AuctionNet's starter kit do. Each must import its own.
    """
    roots = _find_import_roots(file)
    other_roots = _added_roots - set(roots)
    _evict_conflicting_modules(roots, other_roots)
    for root in roots:
        sys.modules.update(_evicted_modules.pop(root, {}))
        if root not in sys.path:
            sys.path.append(root)
            _added_roots.add(root)
    sys.path.sort(key=lambda directory: os.path.realpath(directory) in other_roots)


def _find_import_roots(file: Path) -> list[str]:
    """Return the directory of `file`, and the parent directory of each package that contains it."""
    source = file.read_bytes()
    roots = [str(file.parent)]
    for directory in file.parents[:-1]:
        import_pattern = rb"^\s*(from|import) " + re.escape(os.fsencode(directory.name)) + rb"\b"
        if (directory / "__init__.py").is_file() or re.search(import_pattern, source, re.MULTILINE):
            roots.append(str(directory.parent))
    return roots


def _evict_conflicting_modules(roots: list[str], other_roots: set[str]) -> None:
    """Remove from `sys.modules` the modules from `other_roots` whose top-level name also exists in `roots`."""
    root_by_name = {
        name: _get_import_root(module)
        for name, module in list(sys.modules.items())
        if "." not in name and PathFinder.find_spec(name, roots)
    }
    for name in list(sys.modules):
        root = root_by_name.get(name.partition(".")[0])
        if root in other_roots:
            _evicted_modules[root][name] = sys.modules.pop(name)


def _get_import_root(module: ModuleType) -> str:
    """Return the import root of a top-level `module`, or "" for a Python built-in."""
    location = next(iter(getattr(module, "__path__", [])), None) or getattr(module, "__file__", None)
    return str(Path(location).parent.resolve()) if location else ""
