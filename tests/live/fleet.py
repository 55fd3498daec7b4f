"""Simulated hosts that bid at a `Pacer`'s λ with no budget of their own, and report lagging totals."""

import math
from dataclasses import replace

import numpy as np

from rtbcore import Formula, run_episode
from rtbcore.model.log import MAX_TICKS
from rtbcore.utils.time_zones import DAY, SECOND
from tests.live.exchange import START

MINUTE = 60 * SECOND
TOTAL_NAMES = ("request_count", "impression_count", "cost", "value")


def add_train_times(campaign, duration=DAY):
    """Return the training log with even times before `START`, at the rate of a test log of `duration` milliseconds."""
    rows_before_start = np.arange(len(campaign.train), 0, -1)
    return replace(campaign.train, time=START - rows_before_start * duration // len(campaign.test))


def run_fleet(pacer, log, duration=DAY, interval=MINUTE, has_sample=True):
    """Spread `log` evenly over `duration` milliseconds from `START`, and return the final totals by name.

    Each `interval` is bid at the λ that `pacer` returns for totals that lag by one interval.
    """
    formula = Formula.named(pacer.agent.formula, pacer.agent.c)
    edges = np.arange(duration // interval + 1) * len(log) * interval // duration
    totals = reported = (0, 0, 0, 0.0)
    rows = reported_rows = slice(0)
    for index in range(len(edges) - 1):
        sample = log.pctr[reported_rows] if has_sample else None
        lam = pacer.update(
            START + index * interval, **dict(zip(TOTAL_NAMES, reported, strict=True)), pctr_sample=sample
        )
        reported, reported_rows = totals, rows  # as of now, for the next update
        rows = slice(edges[index], edges[index + 1])
        totals = (rows.stop, *totals[1:])
        if lam < math.inf:
            won = run_episode(log.pctr[rows], log.price[rows], log.click[rows], lam, MAX_TICKS, formula)
            totals = (rows.stop, totals[1] + won.impressions, totals[2] + won.cost, totals[3] + won.value)
    return dict(zip(TOTAL_NAMES, totals, strict=True))
