"""Declaration, validation and unit conversion of agent parameters."""

import dataclasses
import math
from collections.abc import Collection
from numbers import Real
from typing import Any, Literal

Unit = Literal["price", "lambda", "price per value"]
MAX_PARAMETER_VALUE = 1e300  # finite, with headroom for arithmetic


@dataclasses.dataclass(frozen=True)
class Parameter:
    """The metadata of one field of an agent. `param` documents most attributes."""

    help: str = ""
    choices: tuple[str, ...] = ()
    allow_zero: bool = False
    at_most: float = math.inf
    unit: Unit | None = None
    is_switch: bool = False  # The value is True or False.
    optional: bool = False  # Unless set, it is disabled and omitted from a result's `params`.

    def find_violated_constraint(self, value: Any) -> str | None:
        """Return a description of the constraint that `value` violates, or None if it is valid."""
        if self.choices:
            return None if value in self.choices else f"one of {', '.join(self.choices)}"
        if self.is_switch:
            return None if value in (True, False) else "True or False"
        if self.optional or isinstance(value, bool) or self._is_in_range(value):
            return None
        constraint = "a number from 0" if self.allow_zero else "a number above 0"
        return constraint if self.at_most == math.inf else f"{constraint} and at most {self.at_most:,}"

    def _is_in_range(self, value: Any) -> bool:
        if not isinstance(value, Real):
            return False
        return self.allow_zero if value == 0 else 0 < float(value) <= min(self.at_most, MAX_PARAMETER_VALUE)

    def scale_prices(self, value: Any, scale: float) -> Any:
        """Return `value` with prices multiplied by `scale`. A λ is in pCTR per price, so it is divided."""
        if value is None or self.unit is None or scale == 1:
            return value
        return value * (scale**-1 if self.unit == "lambda" else scale)

    def scale_values(self, value: Any, factor: float) -> Any:
        """Return `value` with the auctions' values multiplied by `factor`."""
        if value is None or self.unit in (None, "price"):
            return value
        return value * factor if self.unit == "lambda" else value / factor


def param(
    default: Any,
    help: str,
    *,
    choices: Collection[str] = (),
    allow_zero: bool = False,
    at_most: float = math.inf,
    unit: Unit | None = None,
) -> Any:
    """Declare a parameter of an agent, with its constraints and its help text for `rtb agents`.

    Args:
        default: None means that `fit` chooses the value.
        help: A short description.
        choices: The allowed strings. If empty, the value is a positive number or a bool.
        allow_zero: Whether the number may be 0.
        at_most: The maximum value.
        unit: Users give and see a "price", a "lambda" or a "price per value" in the log's own units; inside the
            agent it is in ticks, and in the task's `value_unit` if there is one.

    Example:
        >>> class Mine(EpisodeAgent):
        ...     gain: float = param(3.0, "how hard λ reacts", at_most=10)
    """
    return _make_field(default, Parameter(help, tuple(choices), allow_zero, at_most, unit))


def option(help: str, choices: Collection[str] = ()) -> Any:
    """Declare a parameter that is disabled, and omitted from a result's `params`, unless it is set."""
    return _make_field(None, Parameter(help, tuple(choices), optional=True))


def switch(help: str) -> Any:
    """Declare a boolean `option` with the text `help`."""
    return _make_field(None, Parameter(help, is_switch=True, optional=True))


def get_parameter(field: dataclasses.Field[Any]) -> Parameter | None:
    """Return the `Parameter` of `field`, or None for an ordinary annotated attribute, which accepts any value."""
    return field.metadata.get("parameter")


def scale_param_values(agent: Any, params: dict[str, Any], factor: float) -> dict[str, Any]:
    """Return the `params` of `agent` with the auctions' values multiplied by `factor`."""
    parameters = {field.name: get_parameter(field) for field in dataclasses.fields(agent)}
    return {name: (parameters.get(name) or Parameter()).scale_values(value, factor) for name, value in params.items()}


def _make_field(default: Any, parameter: Parameter) -> Any:
    return dataclasses.field(default=default, metadata={"parameter": parameter})
