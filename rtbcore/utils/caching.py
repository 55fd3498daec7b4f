"""`functools.cached_property` for functions that a higher layer defines on an immutable object, such as a `Log`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class _Results(dict[Callable[..., Any], Any]):
    """The cached results of one object. They are left out when it is pickled for a worker process."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Results, ()


def get_cached_results(instance: object) -> dict[Callable[..., Any], Any]:
    """Return the results that `cache_on_instance` holds in `instance`, by function."""
    return vars(instance).setdefault("_cached_results", _Results())


def cache_on_instance(function: Callable[[T], R]) -> Callable[[T], R]:
    """Return `function` with its result stored in its one argument, for the lifetime of that argument."""

    @functools.wraps(function)
    def get_result(instance: T) -> R:
        results = get_cached_results(instance)
        if get_result not in results:
            results[get_result] = function(instance)
        return results[get_result]

    return get_result
