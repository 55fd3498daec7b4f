"""The base classes of agents. All prices, costs, bids and budgets are in ticks.

`fit` sets an agent's parameters, and `act` may update its state during a flight. The optional hooks do not mutate the
agent: `trained` for the slow part of `fit`, and `resolve_defaults` and `resolve_formula` to choose parameters.
"""

import dataclasses
import typing
from collections.abc import Sequence
from typing import Any, ClassVar, Self, cast

from rtbcore.agents.lookalike import VARIANTS
from rtbcore.agents.parameters import Parameter, get_parameter, option
from rtbcore.agents.state import Outcomes, State
from rtbcore.agents.task import Task
from rtbcore.auction.formulas import LINEAR, Formula
from rtbcore.model.log import Campaign
from rtbcore.model.requests import Requests
from rtbcore.prices.shading import Shading
from rtbcore.protocols.protocol import Protocol
from rtbcore.utils.display import Progress, ignore_progress
from rtbcore.utils.errors import InputError


@typing.dataclass_transform(kw_only_default=True)
@dataclasses.dataclass(kw_only=True, eq=False)
class Agent:
    """The common base class of agents. Derive from `EpisodeAgent`, `BatchAgent` or `AuctionAgent`.

    Every subclass is a dataclass, and its annotated attributes are its parameters. `fit` fills in those left None.
    """

    name: ClassVar[str] = "agent"  # in tables; by default the class's own name
    random: ClassVar[bool] = True  # False lets a study use one run for all seeds
    trains: ClassVar[bool] = False  # whether `trained` is slow, so that a study calls it once for all budgets
    has_ceiling: ClassVar[bool] = False  # whether its bids are capped at twice the maximum training price, by default
    is_logging_policy: ClassVar[bool] = False  # if True, its result on a bid log is the log's own outcomes
    # Under a CPC cap, "guard" raises an `EpisodeAgent`'s λ as far as the cap requires, "refuse" raises `InputError`,
    # and "free" leaves the cap to the agent.
    under_cap = "free"
    # A built-in agent's attributes that change after `fit`, by stored key: see `rtbcore.live.snapshot`.
    SAVED_FIELDS: ClassVar[dict[str, str]] = {}
    # The row hashes of the logs that it was trained on before `fit`: see `rtbcore.agents.overlap`.
    training_row_hashes = frozenset[int]()

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__
        if "random" not in vars(cls):  # Not inherited: a deterministic class may have a stochastic subclass.
            cls.random = True
        dataclasses.dataclass(cls, kw_only=True, eq=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            parameter = get_parameter(field)
            value = getattr(self, field.name)
            if parameter and value is not None and (constraint := parameter.find_violated_constraint(value)):
                raise InputError(f"{self.name}: {field.name} must be {constraint}, not {value!r}")

    def fit(self, task: Task) -> None:
        """Fit the agent to `task`. Called once, on a copy of the agent, before the first flight."""

    def resolve_defaults(self, protocol: Protocol) -> Self:
        """Return an agent like this one with the defaults that depend on `protocol` filled in."""
        return self

    def trained(
        self,
        campaign: Campaign,
        protocol: Protocol,
        seed: int,
        others: Sequence[Campaign] = (),
        progress: Progress = ignore_progress,
    ) -> Self:
        """Return an agent like this one with the budget-independent part of `fit` done for `campaign` and `protocol`.

        Args:
            others: If not empty, the campaigns to train on instead of `campaign`.
        """
        return self

    def draws(self) -> bool:
        """Return whether the result of a run depends on the seed."""
        return self.random

    def params(self, scale: float = 1) -> dict[str, Any]:
        """Return the parameters by name, with prices multiplied by `scale` and λs divided by it."""
        params = {}
        for field in dataclasses.fields(self):
            parameter = get_parameter(field) or Parameter()
            value = getattr(self, field.name)
            if value is not None or not parameter.optional:
                params[field.name] = parameter.scale_prices(value, scale)
        return params


class EpisodeAgent(Agent):
    """Sets λ before each episode, in plain Python. The kernel then bids `formula` at that λ.

    Example:
        >>> class Fixed(EpisodeAgent):
        ...     def fit(self, task):
        ...         self.lam = task.best_lambda()
        ...
        ...     def act(self, state):
        ...         return self.lam
    """

    lookalike: str | None = option("weight each bid by the user's similarity to the training clickers", VARIANTS)
    cold_start: str | None = option("learn a factor on the pCTR for each value of this feature, from the clicks won")
    # These two are not annotated, and so are parameters only of the subclasses that declare them.
    formula = "linear"  # or "ortb1" or "ortb2"
    c = cast(float | None, None)  # of an ORTB formula, in ticks
    shading = cast(Shading | None, None)  # if `fit` sets it to `task.shading()`, it replaces the formula

    def act(self, state: State) -> float:
        """Return the next episode's λ, in pCTR per tick. A flight starts when `state.t` is 0."""
        raise NotImplementedError(f"{type(self).__name__} must define act(self, state)")

    def resolve_formula(self, task: Task) -> Formula:
        """Return the bid formula given by `formula` and `c`. An override may fit an unset `c` to `task`."""
        return Formula.named(self.formula, self.c)

    def set_formula(self, formula: Formula) -> None:
        """Store `formula` in the attributes `formula` and `c`."""
        self.formula = formula.name
        self.c = None if formula.kind == LINEAR else formula.c

    def draws(self) -> bool:
        return self.random or self.cold_start is not None


class BatchAgent(Agent):
    """Bids on a batch of requests at once, in NumPy, scikit-learn, torch or anything else.

    In a replay a batch is an episode. Inside a host it is the requests of one call.

    Example:
        >>> class Linear(BatchAgent):
        ...     def fit(self, task):
        ...         self.lam = task.best_lambda()
        ...
        ...     def bids(self, requests, state):
        ...         return requests.pctr / self.lam
    """

    def bids(self, requests: Requests, state: State) -> Any:
        """Return an array with a bid in ticks for each of `requests`. `state` is that of the episode's start."""
        raise NotImplementedError(f"{type(self).__name__} must define bids(self, requests, state)")

    def start_episode(self, state: State) -> float | None:
        """Start an episode, even an empty one, in `state`. Optionally return a λ for the episode's record."""
        return None

    def observe(self, outcomes: Outcomes) -> None:
        """Receive one batch's `outcomes` when its episode is reported: before the next, unless there is a delay."""

    def check(self, requests: Requests) -> None:
        """Raise `InputError` if `requests` lacks a column that the agent needs. Called before `bids`."""


class AuctionAgent(Agent):
    """Computes each bid, in a function that Numba compiles.

    Example:
        >>> class Linear(AuctionAgent):
        ...     def fit(self, task):
        ...         self.table = task.best_lambda()
        ...
        ...     @staticmethod
        ...     def bid(pctr, auctions_left, budget_left, table):
        ...         return pctr / table
    """

    table = cast(Any, 0.0)  # set by `fit` and passed to `bid`: a number, an array or a tuple of them

    @staticmethod
    def bid(pctr: float, auctions_left: int, budget_left: int, table: Any) -> float:
        """Return the bid in ticks for one request. `auctions_left` includes this auction; `budget_left` is in ticks."""
        raise NotImplementedError("define bid(pctr, auctions_left, budget_left, table) as a static method")
