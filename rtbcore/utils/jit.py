"""`@jit`: Numba's `njit` with the options that all our compiled code shares, and a cache that is safe.

Numba invalidates a function's cache only when the function's own file changes, though the machine code also holds the
callees and constants of other files. So a function is cached under a name that carries a checksum of its file and
of every file of ours that it imports, directly or not, in any directory.
"""

import contextlib
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core.caching import FunctionCache
from numba.core.sigutils import normalize_signature
from numba.core.types import Type, unliteral

F = TypeVar("F", bound=Callable[..., Any])

ROOT = Path(__file__).parents[2]  # the directory that holds our packages
# Compiled code sees only a module's globals, so imports inside functions don't count. Ruff forbids relative ones.
PROJECT_IMPORT = re.compile(rb"^(?:from|import) ((?:rtbcore|bidders|learners)[\w.]*)", re.MULTILINE)

SHARED_OPTIONS = {
    "nogil": True,  # so that threads can run kernels concurrently
    "error_model": "numpy",  # division vectorises only where it cannot raise
    "fastmath": False,  # If unset, it is inherited from a caller, which changes rounding.
    "no_cfunc_wrapper": True,  # The wrapper for calls through a pointer is unused, and takes time to compile.
}


def jit(cache: bool = True, **options: Any) -> Callable[[F], F]:
    """Return a decorator that compiles a function on its first call.

    Args:
        cache: Whether the machine code is kept on disk for later processes.
        options: Options of `numba.njit`. They override `SHARED_OPTIONS`.
    """

    def decorate(function: F) -> F:
        function.__qualname__ += f"_{_compute_transitive_checksum(Path(inspect.getfile(function))):08x}"
        compiled = numba.njit(**(SHARED_OPTIONS | options))(function)
        _disable_literal_specialization(compiled)
        if cache:
            with contextlib.suppress(RuntimeError):  # no directory is writable: compile in each process
                compiled._cache = _FaultTolerantCache(function)
        return compiled

    return decorate


def jit_inner(**options: Any) -> Callable[[F], F]:
    """Return `jit(**options)` without the Python wrapper, which compiles faster. Calls from Python run uncompiled."""

    def decorate(function: Any) -> Any:
        function.compiled = jit(no_cpython_wrapper=True, **options)(function)
        function._numba_type_ = numba.typeof(function.compiled)  # the type that compiled callers see
        return function

    return decorate


def _disable_literal_specialization(compiled: Any) -> None:
    """Make calls of `compiled` with literals, such as `f(0)` and `f(1)`, share one specialization."""
    resolve_call = compiled.get_call_template

    def resolve_without_literals(args: Sequence[Type], keywords: dict[str, Type]) -> Any:
        return resolve_call(
            [unliteral(kind) for kind in args], {name: unliteral(kind) for name, kind in keywords.items()}
        )

    compiled.get_call_template = resolve_without_literals


@functools.cache
def _compute_transitive_checksum(file: Path) -> int:
    visited = {file}
    to_visit = [file]
    while to_visit:
        new_files = _find_imported_files(to_visit.pop()) - visited
        visited |= new_files
        to_visit += new_files
    return zlib.crc32(b"".join(_read_source(path) for path in sorted(visited, key=str)))


@functools.cache
def _find_imported_files(file: Path) -> frozenset[Path]:
    """Return the project files that `file` imports. A package counts as all of its files."""
    return frozenset().union(*map(_list_module_files, PROJECT_IMPORT.findall(_read_source(file))))


@functools.cache
def _list_module_files(module: bytes) -> list[Path]:
    path = ROOT.joinpath(*module.decode().split("."))
    return list(path.rglob("*.py")) if path.is_dir() else [path.with_suffix(".py")]


@functools.cache
def _read_source(file: Path) -> bytes:
    return file.read_bytes()


class _FaultTolerantCache(FunctionCache):
    """A cache that falls back to compiling on a full disk or a corrupt file, where Numba's own raises."""

    def load_overload(self, argument_types: Any, context: Any) -> Any:
        try:
            loaded = super().load_overload(argument_types, context)
        except Exception:  # a damaged pickle can raise anything
            return self._invalidate()
        # Two processes that save a function at once, for different types, may both take the same file.
        if loaded and loaded.signature.args != normalize_signature(argument_types)[0]:
            return self._invalidate()
        return loaded

    def save_overload(self, *args: Any) -> None:
        try:
            super().save_overload(*args)
        except OSError:
            self._invalidate()  # the index is written first, and may now point at an older version's code

    def _invalidate(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()
