"""`check_agent`: test an agent for determinism and information leakage."""

import copy
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from rtbcore.agents.base import Agent, BatchAgent
from rtbcore.agents.fitting import fit_agent
from rtbcore.agents.preparation import prepare_run
from rtbcore.agents.task import Task
from rtbcore.backtest.replay import run_agent_on_log
from rtbcore.model.log import Campaign, Log
from rtbcore.protocols.budget import Budget
from rtbcore.protocols.protocol import PROTOCOLS, Protocol, make_protocol
from rtbcore.utils.errors import InputError

SPLIT_ROW_COUNT = 6500  # several flights of `rlb`, and a short last one
ROW_INTERVAL_MS = 40_000  # each split spans three days
CUTOFF_ROW = SPLIT_ROW_COUNT // 2 + 7  # mid-episode; auctions from this row on are perturbed


def check_agent(agent: Agent, protocols: Iterable[str | Protocol] = tuple(PROTOCOLS)) -> None:
    """Raise `InputError` unless `agent` satisfies the contract on a small synthetic campaign under all `protocols`.

    The agent must run, and its bids must be deterministic given the seed, independent of later auctions, and
    independent of the prices and clicks of lost auctions.
    """
    for protocol in protocols:
        _check_protocol(make_protocol(protocol), agent)


def _check_protocol(protocol: Protocol, agent: Agent) -> None:
    run = prepare_run(_make_synthetic_campaign(seed=0), protocol, Budget.share("1/16"), agent)
    task, test = run.task, run.campaign.test
    fitted_agent = fit_agent(agent, task)
    bids = _collect_bids(fitted_agent, test, task)

    def assert_same_bids(other_bids: np.ndarray, condition: str) -> None:
        changed = np.flatnonzero(other_bids != bids[: len(other_bids)])
        if len(changed):
            raise InputError(
                f"agent {agent.name} breaks the contract under protocol {protocol.name}: "
                f"its bid on auction {changed[0] + 1} changes {condition}"
            )

    assert_same_bids(_collect_bids(fit_agent(agent, task), test, task), "between two runs with the same seed")
    # A BatchAgent receives all requests of an episode at once; other agents receive one at a time.
    edges = protocol.make_schedule(test).edges.ravel()
    visible_count = int(edges[edges > CUTOFF_ROW].min()) if isinstance(agent, BatchAgent) else CUTOFF_ROW + 1
    assert_same_bids(
        _collect_bids(fitted_agent, _perturb_future(test, visible_count), task)[:visible_count],
        "when later auctions change",
    )
    perturbed_log = _perturb_losses(test, lost=bids < test.price)
    assert_same_bids(
        _collect_bids(fitted_agent, perturbed_log, task), "when the prices and clicks of lost auctions change"
    )


def _collect_bids(agent: Agent, log: Log, task: Task) -> np.ndarray:
    bids = np.empty(len(log))
    run_agent_on_log(copy.deepcopy(agent), log, task, bids)
    return bids


def _perturb_future(log: Log, visible_count: int) -> Log:
    """Resample the requests of `log` from row `visible_count` on, and its prices and clicks from CUTOFF_ROW on.

    Outcomes change earlier than requests, because no bid may depend on its own auction's outcome.
    """
    other = _make_synthetic_campaign(seed=1).test
    segment = np.append(log.features["segment"][:visible_count], other.features["segment"][visible_count:])  # type: ignore[arg-type]
    return replace(
        log,
        pctr=np.append(log.pctr[:visible_count], other.pctr[visible_count:] / 3),
        features={"segment": segment},
        price=np.append(log.price[:CUTOFF_ROW], other.price[CUTOFF_ROW:]),
        click=np.append(log.click[:CUTOFF_ROW], other.click[CUTOFF_ROW:]),
    )


def _perturb_losses(log: Log, lost: np.ndarray) -> Log:
    """Flip the clicks of the `lost` rows of `log`, and raise their prices so that they remain lost."""
    return replace(log, price=np.where(lost, log.price + 50, log.price), click=log.click ^ lost)


def _make_synthetic_campaign(seed: int) -> Campaign:
    """Generate an iPinYou-like campaign from `seed`, with every column that a built-in option needs."""
    rng = np.random.default_rng(seed)
    row_count = 2 * SPLIT_ROW_COUNT
    pctr = np.minimum(rng.lognormal(-5, 1, row_count), 1)
    price = np.minimum(rng.lognormal(4, 0.8, row_count), 300).astype(int)
    click = rng.random(row_count) < pctr
    segment = rng.integers(1, 5, row_count, np.uint32)
    log = Log.of(pctr, price, click, time=np.arange(row_count) * ROW_INTERVAL_MS)
    log = replace(
        log,
        lookalike=rng.random(row_count, np.float32),
        features={"segment": segment},
        bid=np.full(row_count, 70, np.uint16),
    )
    return Campaign("check", train=log[:SPLIT_ROW_COUNT], test=log[SPLIT_ROW_COUNT:], source="simulated")
