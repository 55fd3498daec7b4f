"""A trace: each auction's bid and outcome, as a DataFrame or a file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rtbcore.agents.preparation import PreparedRun
from rtbcore.auction.rules import LOST, Rules, get_submitted_bids, settle_auctions
from rtbcore.model.log import Log, convert_to_log_unit
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import File, write_atomically

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

WRITE_CHUNK_ROWS = 2**20  # bounds the memory used to write a long trace
SETTLE_CHUNK_ROWS = 2**16  # allocating a second copy of a long flight takes longer than settling it


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Every bid of a replay and its outcome. docs/market.md lists the columns."""

    log: Log
    source: str
    rules: Rules
    edges: np.ndarray  # episode boundaries, from the run's `Schedule`
    budgets: np.ndarray  # ticks per flight, including carry-over
    bids: np.ndarray  # ticks, before the rules cap or cut them
    paid: np.ndarray  # ticks, or LOST

    @classmethod
    def from_run(cls, run: PreparedRun, bids: np.ndarray, episodes: np.ndarray) -> Trace:
        """Build the trace of `run` from `bids` (ticks) and `episodes`. Settling the bids again checks the kernel."""
        log, rules, edges = run.test, run.task.rules, run.schedule.edges
        first_episodes = episodes[:, 0]
        budgets = first_episodes["budget_left"] + first_episodes["cost"]
        paid = np.empty(len(log), np.int64)
        for flight_edges, budget in zip(edges.tolist(), budgets.tolist(), strict=True):
            end = flight_edges[-1]
            for start in range(flight_edges[0], end, SETTLE_CHUNK_ROWS):
                rows = slice(start, min(start + SETTLE_CHUNK_ROWS, end))
                first_price = None if log.first_price is None else log.first_price[rows]
                paid[rows] = settle_auctions(bids[rows], log.price[rows], budget, rules, first_price)
                budget -= int(paid[rows].clip(0).sum())
        return cls(log, run.campaign.source, rules, edges, budgets, bids, paid)

    @property
    def revenue(self) -> float | None:
        """The realized revenue of the won auctions, or None if the log has no revenue column."""
        return None if self.log.revenue is None else float(self.log.revenue.sum(where=self.paid != LOST))

    def to_frame(self) -> pd.DataFrame:
        """Return one row per auction, with prices in the log's own unit."""
        import pyarrow as pa

        return pa.Table.from_batches(self._iter_batches()).to_pandas()

    def write(self, path: File) -> None:
        """Write the rows of `to_frame` to `path`, a .csv or .parquet file."""
        from pyarrow.csv import CSVWriter
        from pyarrow.parquet import ParquetWriter

        open_writer = {".csv": CSVWriter, ".parquet": ParquetWriter}.get(Path(path).suffix.lower())
        if open_writer is None:
            raise InputError(f"cannot write {path}: its name must end in .csv or .parquet")
        batches = self._iter_batches()
        first = next(batches)
        with write_atomically(path) as temporary_path, open_writer(str(temporary_path), first.schema) as writer:
            writer.write(first)
            for batch in batches:
                writer.write(batch)

    def _iter_batches(self) -> Iterator[pa.RecordBatch]:
        cumulative_cost = np.zeros(len(self.log) + 1, np.int64)
        np.cumsum(self.paid.clip(0), out=cumulative_cost[1:])
        for first in range(0, len(self.log), WRITE_CHUNK_ROWS):
            rows = np.arange(first, min(first + WRITE_CHUNK_ROWS, len(self.log)))
            yield self._build_batch(rows, cumulative_cost)

    def _build_batch(self, rows: np.ndarray, cumulative_cost: np.ndarray) -> pa.RecordBatch:
        import pyarrow as pa

        log = self.log
        episode_starts = self.edges[:, :-1]
        episode_indices = np.searchsorted(episode_starts.ravel(), rows, side="right") - 1
        flight, episode = np.divmod(episode_indices, episode_starts.shape[1])
        won = self.paid[rows] != LOST
        cost = self.paid[rows].clip(0)
        spent_in_flight = cumulative_cost[rows] - cumulative_cost[episode_starts[flight, 0]]
        budget_before = self.budgets[flight] - spent_in_flight
        first_price = None if log.first_price is None else log.first_price[rows]

        def to_price_array(ticks: np.ndarray) -> pa.Array:
            return pa.array(convert_to_log_unit(ticks, log.scale), from_pandas=True)  # NaN becomes an empty cell

        columns = {"source": pa.repeat(self.source, len(rows)), "flight": flight + 1, "episode": episode + 1}
        if log.time is not None:
            columns["time"] = pa.array(log.time[rows], pa.timestamp("ms", "UTC"))
        if len(log.pctr):
            columns["pctr"] = log.pctr[rows]
        if log.value is not None:
            columns["value_if_won"] = log.value[rows]
        if first_price is not None:
            columns["auction"] = pa.array(["second", "first"]).take(first_price)
        columns |= {
            "won": won.view(np.uint8),
            **({"click": log.click[rows] & won} if log.facts.has_clicks else {}),
            "price": to_price_array(log.price[rows]),
            **({"price_known": log.price_known[rows]} if log.price_known is not None else {}),
            "bid": to_price_array(get_submitted_bids(self.bids[rows], budget_before, self.rules, first_price)),
            "cost": to_price_array(cost),
            "budget_left": to_price_array(budget_before - cost),
            "value": log.values[rows].astype(np.float64) * won,
        }
        if log.revenue is not None:
            columns["revenue"] = log.revenue[rows] * won
        return pa.record_batch(columns)
