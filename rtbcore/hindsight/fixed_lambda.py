"""Replay of thousands of (λ, budget) pairs over one log, using the λ index on all cores.

The log is split into chunks, and consecutive chunks form a section. In each round every thread indexes one section.
The threads then partition the pairs, and advance each pair through those sections in order.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from rtbcore.auction.formulas import Formula
from rtbcore.hindsight.lambda_index import LambdaIndex, build_index, run_indexed_episode
from rtbcore.model.log import MAX_TICKS, Log
from rtbcore.protocols.days import prorate_budget
from rtbcore.protocols.protocol import Protocol, Schedule
from rtbcore.utils.cores import count_cpu_cores
from rtbcore.utils.jit import jit

CHUNK_ROWS = 8192  # rows sorted together: their keys stay in the cache while every pair searches them
SECTION_CHUNKS = 32  # chunks that a thread indexes at a time, so that memory does not grow with the log
MIN_PAIRS_TO_SORT = 100  # for fewer pairs, the kernel is faster than building the index
BATCHES_PER_THREAD = 2  # batches of pairs, for load balancing

# A pair's parameters and running totals.
PAIR_DTYPE = np.dtype(
    [
        ("lam", np.float64),
        ("budget", np.int64),  # of a whole flight
        ("budget_left", np.int64),
        ("impressions", np.int64),
        ("clicks", np.int64),
        ("cost", np.int64),
        ("value", np.float64),
    ],
    align=True,
)


class SweepTotals(NamedTuple):
    """The fields of `Totals`, each an array with one entry per (λ, budget) pair."""

    impressions: np.ndarray
    clicks: np.ndarray
    cost: np.ndarray
    value: np.ndarray


class Section(NamedTuple):
    """Consecutive chunks, each of which is one episode of the index."""

    chunks: LambdaIndex
    flights_before: np.ndarray  # flights started before each chunk; the last entry is for the section's end


def compute_sweep_totals(
    log: Log,
    protocol: Protocol,
    formula: Formula,
    lambdas: np.ndarray,
    budgets: np.ndarray,
    progress: Callable[[int, int], None] | None = None,
    schedule: Schedule | None = None,
) -> SweepTotals:
    """Replay `log` once for each pair of a fixed λ and a budget.

    Args:
        lambdas: Each pair's λ.
        budgets: Each pair's budget for a whole flight, in ticks.
        progress: Called with the number of completed sections and the total number.
        schedule: The flights and their shares of a budget; built from `log` by default.
    """
    pairs = np.zeros(len(lambdas), PAIR_DTYPE)
    pairs["lam"] = lambdas
    pairs["budget"] = budgets
    rules = protocol.get_tick_rules(log.scale)
    schedule = schedule or protocol.make_schedule(log)
    chunk_edges, flights_before = _split_into_chunks(log, schedule.edges[:, 0])
    weights, whole_weight = schedule.budget_weights

    def index_section(first_chunk: int) -> Section:
        end_chunk = first_chunk + SECTION_CHUNKS
        edges = chunk_edges[first_chunk : end_chunk + 1]
        rows = log[edges[0] : edges[-1]]
        index = build_index(rows, edges - edges[0], formula, rules, skip_sorting=len(pairs) < MIN_PAIRS_TO_SORT)
        return Section(index, flights_before[first_chunk : end_chunk + 1])

    def replay_batch(sections: list[Section], batch: np.ndarray) -> None:
        for section in sections:
            _replay_section(section, np.array(weights), whole_weight, protocol.carry_over, batch)

    thread_count = count_cpu_cores()
    batch_size = max(math.ceil(len(pairs) / (BATCHES_PER_THREAD * thread_count)), 1)
    batches = [pairs[start : start + batch_size] for start in range(0, len(pairs), batch_size)]
    first_chunks = range(0, len(chunk_edges) - 1, SECTION_CHUNKS)
    with ThreadPoolExecutor(thread_count) as pool:
        for done_count in range(0, len(first_chunks), thread_count):
            sections = list(pool.map(index_section, first_chunks[done_count : done_count + thread_count]))
            list(pool.map(partial(replay_batch, sections), batches))  # `list` waits for them, and raises their errors
            if progress:
                progress(done_count + len(sections), len(first_chunks))
    return SweepTotals(pairs["impressions"], pairs["clicks"], pairs["cost"], pairs["value"])


def _split_into_chunks(log: Log, flight_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row edges of chunks of `log` that each lie in one flight, and the flights started before each edge."""
    flight_edges = np.append(flight_starts, len(log))
    edges = np.union1d(flight_edges, np.arange(0, len(log), CHUNK_ROWS))
    return edges, np.searchsorted(flight_starts, edges)


@jit(_nrt=False)  # Reference counting on the index would make the threads contend.
def _replay_section(
    section: Section, flight_weights: np.ndarray, whole_weight: int, carry_over: bool, pairs: np.ndarray
) -> None:
    """Advance the totals and the remaining budget of each of `pairs` to the end of `section`."""
    index = section.chunks
    for chunk in range(len(section.flights_before) - 1):
        # Several flights start at one chunk if those before the last have no auctions.
        first_flight = section.flights_before[chunk]
        end_flight = section.flights_before[chunk + 1]
        for i in range(len(pairs)):
            pair = pairs[i]
            budget_left = pair.budget_left
            for flight in range(first_flight, end_flight):
                budget = prorate_budget(pair.budget, flight_weights[flight], whole_weight)
                carried_over = budget_left if carry_over else 0
                budget_left = budget + min(carried_over, MAX_TICKS - budget)  # so the sum cannot overflow
            totals = run_indexed_episode(index, chunk, pair.lam, budget_left)
            pair.budget_left = budget_left - totals.cost
            pair.impressions += totals.impressions
            pair.clicks += totals.clicks
            pair.cost += totals.cost
            pair.value += totals.value
