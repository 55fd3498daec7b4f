"""The RL agents: their parameters, and conversion to and from a `Policy`. PyTorch is imported only for training."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from learners.rl.policy import LearningCurve, Policy, Weights, compute_action_scores, create_middle_action_weights
from learners.rl.settings import (
    DEFINING_PARAMETERS,
    MARKET_FIXED_PARAMETERS,
    RECIPES,
    Checkpoint,
    TrainingSettings,
    get_recipe_defaults,
)
from rtbcore import Campaign, EpisodeAgent, Formula, InputError, Protocol, State, Task, param
from rtbcore.agents.fitting import fit_formula_by_value, fit_formula_by_win_curve, prepare_agent
from rtbcore.agents.overlap import compute_row_hashes
from rtbcore.agents.parameters import switch
from rtbcore.agents.preparation import prepare_run
from rtbcore.auction.formulas import FORMULAS
from rtbcore.model.log import convert_to_log_unit
from rtbcore.prices.shading import Shading
from rtbcore.protocols.protocol import format_protocol, make_protocol
from rtbcore.training.actions import ACTION_FACTORS, ActionKind, get_default_lam0_factor
from rtbcore.training.controller import LambdaController
from rtbcore.training.market_controller import MarketController
from rtbcore.training.market_simulator import MarketSimulator
from rtbcore.training.observation import ObservationKind
from rtbcore.training.simulator import RewardKind, Simulator, SimulatorOptions
from rtbcore.utils.display import Progress, format_sources, ignore_progress
from rtbcore.utils.files import File

TRAINING_IRRELEVANT_OPTIONS = ("carry_over",)  # market options that do not affect training

SAC_ALGORITHMS = {"default": "sac", "paper": "sac-with-v", "market": "paired-sac"}  # by recipe
PACING_RECIPES = ("default", "paper")
MAX_MARKET_EPISODES = 500  # in a day; the market model has matrices of that size squared

SimulatorPair = tuple[Simulator | MarketSimulator, Simulator | MarketSimulator]

# The grid search for c. The candidates are the mean price times these powers of 4.
C_POWERS = np.arange(4, -2, -1)
FIRST_PRICE_C_POWERS = np.arange(1, -2.5, -0.5)  # lower and closer together, since there c shades the bid
C_BUDGET_SHARES = (1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64)  # all standard shares: one policy serves them all
C_SEARCH_ROWS = 1_000_000  # The latest rows suffice for so few candidates.


class Learner(EpisodeAgent):
    """An agent that controls λ with a trained network. Derive from `Sac`, `Dqn` or `Drlb`.

    It trains in `fit` unless it has a policy. λ₀ and c always come from the current training log. A parameter that
    is None, except c, is taken from the recipe.

    Attributes:
        weights: The policy's weights; empty until it is trained.
        learning_curve: The training scores as shares of the optimum; empty for a policy with another metric.
        trained_on: The campaigns that the policy was trained on, if not the current one.
    """

    SAVED_FIELDS: ClassVar = {"weights": "weights", "controller": "controller"}
    trains = True
    has_ceiling = True
    under_cap = "guard"
    family: ClassVar[str]  # the built-in learner that this is or derives from; unlike `name`, it is inherited
    lam0_from_previous: ClassVar[bool] = False  # whether λ₀ is the hindsight λ of the flight before

    recipe: str = param("default", "ours, or the state, actions and reward of Yakovleva et al.", choices=PACING_RECIPES)
    formula: str = param("linear", "how a pCTR and λ make a bid", choices=FORMULAS)
    c: float | None = param(None, "the constant of the ORTB formulas", unit="price")
    state: ObservationKind | Literal["market"] = param(
        None, "the policy's observation", choices=(*get_args(ObservationKind), "market")
    )
    actions: ActionKind | Literal["market"] = param(
        None, "steps of λ or from a planned λ, or multiples of λ₀", choices=(*ACTION_FACTORS, "market")
    )
    reward: RewardKind = param(None, "minus the regret, or the value won", choices=get_args(RewardKind))
    drift: bool = param(None, "train on pCTRs and prices with drift, jumps and transients")
    lam0_factor: float = param(None, "multiplies the starting λ: 1, or 0.5 for multipliers", at_most=1000)
    gamma: float = param(None, "the discount on later rewards", allow_zero=True, at_most=1)
    memory: int = param(None, "transitions in the replay buffer", at_most=10_000_000)
    target_period: int = param(None, "updates between copies to the target network")
    return_steps: int = param(None, "episodes whose rewards are summed in a target")
    updates: int = param(None, "gradient steps", at_most=10**9)
    batch: int = param(256, "transitions in an update", at_most=65_536)
    units: int = param(None, "units in each hidden layer", at_most=2048)
    layers: int = param(2, "hidden layers", at_most=8)
    learning_rate: float = param(None, "Adam's rate at the start; it falls to zero", at_most=1)
    shade: bool | None = switch("under first price, false bids the formula and not the shaded bid")

    def __post_init__(self) -> None:
        super().__post_init__()
        # Recorded before fitting sets c. An explicit formula disables shading, unless `shade` is set too.
        self._formula_is_default = self.formula == LEARNERS[self.family].formula and self.c is None
        defaults = get_recipe_defaults(self.recipe, given=vars(self))
        vars(self).update(defaults)
        self._unset_parameters = frozenset(defaults)
        self._validate_recipe()
        if self.lam0_factor is None:
            self.lam0_factor = 1.0 if self.actions == "market" else get_default_lam0_factor(self.actions)
        self.weights: Weights = []
        self.learning_curve: LearningCurve = []
        self.trained_on: list[str] = []

    def _validate_recipe(self) -> None:
        """Raise `InputError` for a parameter that the recipe market would ignore, or that needs that recipe."""
        if self.recipe != "market":
            for name in DEFINING_PARAMETERS:
                if getattr(self, name) == "market":
                    raise InputError(f"{self.name}: {name}=market needs sac with recipe=market, not {self.recipe}")
            return
        fixed_values = {name: RECIPES["market"][name] for name in MARKET_FIXED_PARAMETERS} | {"lookalike": None}
        for name, fixed_value in fixed_values.items():
            if getattr(self, name) != fixed_value:
                raise InputError(
                    f"{self.name}: {name}={getattr(self, name)} does not apply to recipe=market, the default under a "
                    "soft target; omit it, or choose the pacing learner with actions=extra-wide"
                )

    def resolve_defaults(self, protocol: Protocol) -> Self:
        """Return a copy with the recipe market if `protocol` has a soft target and no parameter chooses another."""
        is_market = protocol.has_soft_cap and protocol.episodes <= MAX_MARKET_EPISODES
        if self.recipe == "market" and not is_market:
            raise InputError(
                f"{self.name}: recipe=market needs a soft target, as in a competition or under the protocol "
                f"auctionnet, and at most {MAX_MARKET_EPISODES} episodes; train with recipe=default for this run"
            )
        is_open = self.recipe == "default" and {"state", "actions"} <= self._unset_parameters
        if not (is_market and is_open and self.family == "sac"):
            return self
        agent = copy.copy(self)
        vars(agent).update({name: RECIPES["market"][name] for name in self._unset_parameters}, recipe="market")
        agent._validate_recipe()
        return agent

    def make_training_settings(self) -> TrainingSettings:
        """Return the hyperparameters of the training loop."""
        return TrainingSettings(
            algorithm=self.family,
            action_count=1 if self.actions == "market" else len(ACTION_FACTORS[self.actions]),
            reward=self.reward,
            updates=self.updates,
            batch_size=self.batch,
            buffer_size=self.memory,
            hidden_sizes=(self.units,) * self.layers,
            learning_rate=self.learning_rate,
            gamma=self.gamma,
            target_period=self.target_period,
            return_steps=self.return_steps,
        )

    def make_simulator_options(self, task: Task) -> SimulatorOptions:
        """Return the simulator's options, with the formula for the training log of `task`."""
        assert self.state != "market" and self.actions != "market"
        return SimulatorOptions(
            formula=self.resolve_formula(task),
            observation=self.state,
            actions=self.actions,
            reward=self.reward,
            is_randomized=True,
            drift=self.drift,
            is_risk_averse=self.reward == "regret",
            lam0_from_previous=self.lam0_from_previous,
            lam0_factor=self.lam0_factor,
            lookalike=self.lookalike,
        )

    def resolve_formula(self, task: Task) -> Formula:
        """Return the formula, with c fitted on the training log of `task` unless it is set."""
        if self.formula == "linear" or self.c is not None or self.recipe == "paper":
            return fit_formula_by_win_curve(task, self.formula, self.c)
        mean_price = max(task.log.cost / len(task.log), 1)
        if self.recipe == "market" and task.slots > 1 and not task.rules.first_price:
            return Formula.named(self.formula, mean_price)  # as `planner` does: a high bid buys a more expensive slot
        powers = FIRST_PRICE_C_POWERS if task.rules.first_price else C_POWERS
        c_candidates = [mean_price * 4.0**power for power in powers]
        rates = [mean_price * share for share in C_BUDGET_SHARES]
        return fit_formula_by_value(self.formula, c_candidates, task.log[-C_SEARCH_ROWS:], task.rules, rates)

    def _resolve_shading(self, task: Task) -> Shading | None:
        """Return the shading that replaces the formula in `task`, if any."""
        is_shaded = task.rules.first_price and (self._formula_is_default if self.shade is None else self.shade)
        return task.shading() if is_shaded else None

    def _create_simulators(self, task: Task) -> SimulatorPair:
        """Return the simulators of `task` for training and for scoring checkpoints."""
        if self.recipe == "market":
            bids = self._resolve_shading(task) or self.resolve_formula(task)
            simulator = MarketSimulator(task, bids, self.lam0_factor)
            return simulator, simulator  # which draws new days each time
        # The formula is far faster than shading. Observations are ratios, so the policy applies to shaded bids too.
        options = self.make_simulator_options(task)
        return Simulator(task, options, "training"), Simulator(task, options, "held-out")

    def fit(self, task: Task) -> None:
        vars(self).update(vars(self.resolve_defaults(task.protocol)))
        formula = self.resolve_formula(task)
        self.set_formula(formula)
        if not self.weights:
            simulators = [self._create_simulators(task)]
            self.weights, self.learning_curve = _train_network(self, simulators, task.seed, task.progress)
        self.shading = self._resolve_shading(task)
        self.controller: LambdaController | MarketController
        if self.recipe == "market":
            self.controller = MarketController(task, self.shading or formula, self.lam0_factor)
            self.under_cap = "free"
            return
        # A test flight's hindsight λ needs the prices of lost auctions, so use the last training flight.
        lam0_log = task.log[-task.auctions :] if self.lam0_from_previous else task.log
        self.controller = LambdaController(task, self.shading or formula, self.make_simulator_options(task), lam0_log)

    def act(self, state: State) -> float:
        return self.controller.act(state, self._select_greedy_action)

    def _select_greedy_action(self, observation: np.ndarray) -> np.number:
        scores = compute_action_scores(self.weights, observation)
        return np.tanh(scores.flat[0]) if self.recipe == "market" else scores.argmax()

    def trained(
        self,
        campaign: Campaign,
        protocol: Protocol,
        seed: int,
        others: Sequence[Campaign] = (),
        progress: Progress = ignore_progress,
    ) -> Self:
        if self.weights:
            return self
        policy = train(self, others or campaign, protocol, seed=seed, progress=progress)
        return self._copy_with_policy(policy, from_other_logs=bool(others))

    def _copy_with_policy(self, policy: Policy, from_other_logs: bool) -> Self:
        """Return a copy that runs `policy`. If `from_other_logs`, it reports those logs and rejects their rows."""
        agent = copy.copy(self)
        resolved_names = policy.params.keys() & {"recipe", *self._unset_parameters}
        vars(agent).update({name: policy.params[name] for name in resolved_names})
        agent._unset_parameters = frozenset()  # The weights fix the recipe, under any protocol.
        agent.weights = policy.weights
        agent.learning_curve = policy.curve if policy.curve_share_of == "optimum" else []
        if from_other_logs:
            agent.training_row_hashes = frozenset(policy.marks)
            agent.trained_on = [format_sources({entry["name"]: entry["source"]}) for entry in policy.trained_on]
        return agent

    def make_untrained_copy(self, weights: Weights) -> Self:
        """Return a copy that runs the policy from which the training of `weights` started."""
        agent = copy.copy(self)
        agent.weights = create_middle_action_weights(weights)
        return agent

    def make_fixed_lambda_baseline(self, weights: Weights) -> Self:
        """Return a copy that keeps λ at λ₀, as a baseline for the policy with `weights`."""
        agent = self.make_untrained_copy(weights)
        if self.actions == "plan":  # whose middle action moves λ
            agent.actions = "wide"
        return agent

    def draws(self) -> bool:
        return not self.weights or self.cold_start is not None

    def params(self, scale: float = 1) -> dict[str, Any]:
        params = super().params(scale)
        if self.trained_on:
            params["trained_on"] = self.trained_on
        return params


def _override_default(name: str, default: Any) -> Any:
    """Redeclare the `Learner` parameter `name` with another `default`, keeping its help text and constraints."""
    return dataclasses.field(default=default, metadata=Learner.__dataclass_fields__[name].metadata)


class Sac(Learner):
    """Soft actor-critic that steers λ (Yakovleva et al.). Under a soft target, its actions are continuous."""

    name = family = "sac"
    recipe: str = param("default", "ours; that of Yakovleva et al.; or ours for a soft target", choices=RECIPES)
    formula: str = _override_default("formula", "ortb1")

    def make_training_settings(self) -> TrainingSettings:
        settings = super().make_training_settings()
        return dataclasses.replace(settings, algorithm=SAC_ALGORITHMS[self.recipe])


class Dqn(Learner):
    """A deep Q-network that steers λ."""

    name = family = "dqn"


class Drlb(Learner):
    """DQN with a learned reward and an adaptive ε (Wu et al. 2018)."""

    name = family = "drlb"
    lam0_from_previous = True
    recipe: str = param("paper", "where the parameters left out come from", choices=PACING_RECIPES)
    # The paper has γ = 1 and batches of 32, with which some trainings never learn. A learned reward is noisy, and it
    # already counts the whole flight, so a discount loses little.
    gamma: float = _override_default("gamma", 0.9)
    updates: int = _override_default("updates", 4000)
    units: int = _override_default("units", 100)
    layers: int = _override_default("layers", 3)
    learning_rate: float = _override_default("learning_rate", 2e-3)
    reward: RewardKind = param("paper", "it learns its own from the value that whole flights won", choices=["paper"])


LEARNERS = {learner.family: learner for learner in (Dqn, Drlb, Sac)}


def train(
    agent: Learner,
    campaigns: Campaign | Sequence[Campaign],
    protocol: str | Protocol | None = None,
    *,
    seed: int = 0,
    progress: Progress = ignore_progress,
    callback: Callable[[Checkpoint], object] | None = None,
) -> Policy:
    """Train one policy, for all budgets, on the training logs of `campaigns`.

    Args:
        agent: The learner, which is not modified. The policy of a subclass is saved as its built-in parent's.
        campaigns: One or several. Each gets an equal share of the training flights.
        protocol: The flight length and the auction rules.
        seed: The same seed gives the same policy.
        progress: Called with the number of completed updates.
        callback: Called with a `Checkpoint`, with the score and the losses, at the start and 20 times after.

    Example:
        >>> train(Sac(), [load_campaign("2259"), load_campaign("2997")]).save("policy.safetensors")
    """
    if isinstance(campaigns, Campaign):
        campaigns = [campaigns]
    if not campaigns:
        raise InputError("campaigns is empty: there is no campaign to train on")
    protocol = make_protocol(protocol)
    tasks = [_make_training_task(agent, campaign, protocol, seed, progress) for campaign in campaigns]

    # One policy serves all campaigns, so the recipe market needs a soft target in each.
    agent = agent.resolve_defaults(min((task.protocol for task in tasks), key=lambda protocol: protocol.has_soft_cap))

    simulators = []
    for task in tasks:
        agent_copy, agent_task = prepare_agent(agent, task)  # c is in each campaign's own ticks
        simulators.append(agent_copy._create_simulators(agent_task))
    weights, curve = _train_network(agent, simulators, seed, progress, callback)

    built_in_params = {field.name for field in dataclasses.fields(LEARNERS[agent.family])}
    return Policy(
        agent=agent.family,
        params={name: value for name, value in agent.params().items() if name in built_in_params},
        protocol=format_protocol(
            tasks[0].protocol.name, tasks[0].protocol.market() | dict.fromkeys(TRAINING_IRRELEVANT_OPTIONS)
        ),
        seed=seed,
        trained_on=[_describe_campaign(campaign, task) for campaign, task in zip(campaigns, tasks, strict=True)],
        curve=curve,
        marks=[row_hash for task in tasks for row_hash in compute_row_hashes(task.log)],
        weights=weights,
    )


def _make_training_task(agent: Learner, campaign: Campaign, protocol: Protocol, seed: int, progress: Progress) -> Task:
    budget = 0  # Each training flight samples its own budget.
    task = prepare_run(campaign, protocol, budget, agent, seed=seed, progress=progress).task
    try:
        log = task.log
    except InputError as error:
        raise InputError(f"cannot train {agent.name} on {campaign.name}: {error}") from error
    return dataclasses.replace(task, auctions=task.auctions or len(log))  # with no test log, a flight is all of it


def _describe_campaign(campaign: Campaign, task: Task) -> dict[str, Any]:
    """Return the entry of `Policy.trained_on` for `campaign` and its `task`."""
    log = task.log
    return {
        "name": campaign.name,
        "source": campaign.source,
        "auctions": len(log),
        "clicks": log.clicks if log.facts.has_clicks else None,
        "cost": convert_to_log_unit(log.logged_cost if log.is_bid_log else log.cost, log.scale),
    }


def _train_network(
    agent: Learner,
    simulator_pairs: Sequence[SimulatorPair],
    seed: int,
    progress: Progress,
    callback: Callable[[Checkpoint], object] | None = None,
) -> tuple[Weights, LearningCurve]:
    from learners.rl.training import learn  # it loads PyTorch

    simulators, validation_simulators = zip(*simulator_pairs, strict=True)
    report_progress = functools.partial(progress, f"Training {agent.name}")
    trained = learn(
        agent.make_training_settings(),
        simulators,
        validation_simulators,
        seed,
        report_progress,
        callback or (lambda _: None),
    )
    if isinstance(simulators[0], Simulator):  # Unused inputs still have their random initial weights.
        trained.weights[0][simulators[0].find_constant_entries()] = 0
    return trained


def from_policy(policy: Policy | File) -> Learner:
    """Return an agent that runs `policy` on any campaign without further training.

    Args:
        policy: A result of `train`, or the path of its file.

    Example:
        >>> replay(load_campaign("3358"), from_policy("policy.safetensors"), "1/8")
    """
    if not isinstance(policy, Policy):
        policy = Policy.load(policy)
    try:
        agent = LEARNERS[policy.agent](**policy.params)
    except (KeyError, TypeError) as error:
        raise InputError(f"the policy has an agent or a parameter that only a newer rtb knows: {error}") from error
    return agent._copy_with_policy(policy, from_other_logs=True)
