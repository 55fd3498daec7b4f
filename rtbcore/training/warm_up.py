"""Ahead-of-time compilation of the training kernels that need no log."""

import math

import numpy as np

from rtbcore.training.observation import FLIGHT_STATS
from rtbcore.training.pctr_level import LEVEL_STATS
from rtbcore.training.regret import (
    COST_AND_VALUE,
    compute_capped_budgets,
    compute_fixed_lambda_values,
    create_hindsight,
)
from rtbcore.training.report import REPORT
from rtbcore.training.sampling import EPISODE
from rtbcore.training.step import (
    ACCOUNT,
    OUTCOME,
    BatchState,
    report_outcomes,
    update_levels,
    write_initial_observations,
)


def compile_training_kernels() -> None:
    """Run the kernels on an empty batch, with the types and in the order in which a `FlightBatch` calls them."""
    amounts = np.empty(0, np.int64)
    schedule = np.empty((0, 1), EPISODE)
    stats = np.empty(0, FLIGHT_STATS)
    observations = np.empty((0, 1), np.float32)
    hindsight = create_hindsight(np.empty((1, 1), COST_AND_VALUE), initial_points=amounts)
    auctions_left, outcomes = np.empty((2, 0), np.int64), np.empty((1, 0), OUTCOME)
    batch = BatchState(0, math.inf, schedule, auctions_left, stats, np.empty(0, ACCOUNT), outcomes)

    compute_capped_budgets(hindsight, schedule, amounts, cpc_cap=math.inf)
    compute_fixed_lambda_values(hindsight, schedule, amounts)
    write_initial_observations(observations, stats, is_paper=False, budgets=amounts, auctions=amounts)
    report_outcomes(batch, t=0, is_paper=False, observations=observations, reports=np.empty(0, REPORT))
    update_levels(np.empty((0, 1)), batch, sums=np.empty(0, LEVEL_STATS), t=0, observations=observations)
