"""What outstanding bids cost `Live` in value, and lagging totals `Pacer`."""

import itertools
from collections import deque

import numpy as np
import pytest

from bidders import Planner
from learners import Sac
from rtbcore import PROTOCOLS, Live, Pacer, replay
from rtbcore.utils.time_zones import DAY, HOUR
from tests.live.exchange import START
from tests.live.fleet import add_train_times, run_fleet

# The flight's milliseconds, and whether updates have a `pctr_sample`. The target is for the first.
FLEET_CASES = [(DAY, True), (DAY, False), (2 * HOUR, True)]


def measure_share_of_replay(campaign, share, outstanding):
    result = replay(campaign, Planner(), share)
    test = campaign.test
    live = Live(Planner(), campaign.train, result.flight_budget, len(test), timeout=np.inf)
    notices = deque()
    for row, (pctr, price) in enumerate(zip(test.pctr.tolist(), test.price.tolist(), strict=True)):
        notices.append((live.bid(pctr, id=row) >= price, price, row))
        while len(notices) > (outstanding if row < len(test) - 1 else 0):
            won, cost, request_id = notices.popleft()
            live.observe(won, cost, id=request_id)
    assert live.totals.cost <= result.flight_budget
    return live.totals.value / result["value"]


@pytest.mark.slow
def test_live_with_outstanding_bids_keeps_replay_value(suite, report, full):
    runs = [(campaign, share) for campaign, share in suite if share not in ("1/32", "1/64")][: None if full else 1]
    means = {}
    for outstanding in (100, 1000):
        shares = [measure_share_of_replay(campaign, share, outstanding) for campaign, share in runs]
        means[outstanding] = np.mean(shares)
        report(
            f"{outstanding:,} bids outstanding: {np.mean(shares):.2%} of a replay's value, at least {min(shares):.2%}"
        )
    assert means[100] >= (0.99 if full else 0.9)


@pytest.mark.slow
@pytest.mark.parametrize("agent_class", [Planner, Sac])
def test_pacer_with_lagging_totals_keeps_replay_value(suite, report, full, agent_class):
    if agent_class is Sac and not full:
        pytest.skip("only with --scores")
    runs = [(campaign, share) for campaign, share in suite if share not in ("1/32", "1/64")][: None if full else 1]
    ratios = {case: [] for case in FLEET_CASES[: None if full else 1]}
    for campaign, group in itertools.groupby(runs, key=lambda run: run[0]):
        agent = agent_class().trained(campaign, PROTOCOLS["whole"], seed=0)
        for _, share in group:
            result = replay(campaign, agent, share)
            for (duration, has_sample), rows in ratios.items():
                pacer = Pacer(agent, add_train_times(campaign, duration), result.flight_budget, end=START + duration)
                totals = run_fleet(pacer, campaign.test, duration, has_sample=has_sample)
                rows.append((totals["value"] / result["value"], totals["cost"] / result.flight_budget))
    for (duration, has_sample), rows in ratios.items():
        value, spend = np.transpose(rows)
        report(
            f"Pacer, {agent_class.name}, {duration // HOUR} hours, {has_sample=}: {value.mean():.2%} of a replay's "
            f"value, at least {value.min():.2%}; spend {spend.min():.2%} to {spend.max():.2%}"
        )
    value, spend = np.transpose(ratios[FLEET_CASES[0]])
    assert value.min() >= 0.98
    assert 0.97 <= spend.min() <= spend.max() <= 1.01
