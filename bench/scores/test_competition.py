"""The scores of `rtb compete` in markets that no constant was chosen on. All of them are simulated."""

import numpy as np
import pandas as pd
import pytest

from bidders import Bslb, Pid, Planner
from learners import Sac
from rtbcore.competition import compete, simulated_market
from rtbcore.intervals import compute_mean_interval
from tests.learners.rl.test_market_learner import make_untrained_sac

FRESH_SEEDS = range(100, 110)


def test_planner_in_fresh_markets_beats_bslb(report, full):
    frames = []
    for seed in FRESH_SEEDS if full else FRESH_SEEDS[:2]:
        market = simulated_market(days=2 if full else 1, auctions=50_000 if full else 480, seed=seed)
        agents = [Planner(), Pid() if full else Pid(kp=0, ki=0.1), Bslb()]
        standings = compete(agents, market, seeds=None if full else 1, uncapped=["bslb"])
        frames.append(standings.frame().assign(market=seed))
    runs = pd.concat(frames)
    shares = runs.pivot_table("share_of_optimum", "market", "agent")
    sums = runs.groupby("agent")[["score", "optimum"]].sum()
    for agent in shares:
        low, high = compute_mean_interval(np.array(shares[agent]))
        summed = sums["score"][agent] / sums["optimum"][agent]
        report(f"fresh markets: {agent} {shares[agent].mean():.3f} ({low:.3f}–{high:.3f}); of the sums {summed:.3f}")
    assert shares["planner"].mean() > (1.15 if full else 1) * shares["bslb"].mean()


def compute_shares_beside_planner(sac, market, seeds):
    """Return each agent's mean share of the optimum when `sac`, `planner` and `pid` compete in `market`."""
    standings = compete([sac, Planner(), Pid(kp=0, ki=0.1)], market, seeds=seeds)
    return standings.frame().groupby("agent")["share_of_optimum"].mean()


@pytest.mark.parametrize(
    ("dynamics", "market_count", "min_lead", "goal"),
    [("drift", 5, 0, 0.015), ("cycle", 5, 0.015, 0.015), ("blocks", 10, -0.01, -0.01)],
)
def test_sac_by_dynamics_reaches_lead_over_planner(report, full, dynamics, market_count, min_lead, goal):
    rows = []
    for seed in FRESH_SEEDS[: market_count if full else 1]:
        market = simulated_market(2 if full else 1, 50_000 if full else 480, seed, dynamics=dynamics)
        shares = compute_shares_beside_planner(Sac() if full else Sac(updates=1), market, 3 if full else 1)
        shares["lead"] = shares["sac"] - shares["planner"]
        if full:
            shares["untrained"] = compute_shares_beside_planner(make_untrained_sac(), market, 3)["sac"]
        rows.append(shares)
    markets = pd.DataFrame(rows)
    assert markets["sac"].between(0, 1).all()
    if full:
        low, high = compute_mean_interval(np.array(markets["lead"]))
        report(f"{dynamics}: {markets.mean().round(4).to_dict()}; the lead is from {low:.4f} to {high:.4f}")
        report(f"{dynamics}: the goal of a lead of {goal} is {'met' if markets['lead'].mean() >= goal else 'missed'}")
        assert markets["lead"].mean() >= min_lead
