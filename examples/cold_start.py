"""What cold start gains when a campaign's pCTR is biased in each segment, and what it costs when it is calibrated.

python examples/cold_start.py [RUNS]
"""

import sys
from dataclasses import replace

import numpy as np

from bidders import Planner
from rtbcore import Campaign, Log, replay
from rtbcore.data import simulate
from rtbcore.intervals import compute_mean_interval

SEGMENTS = 8
SYNTHETIC_CAMPAIGN = simulate("2997")


def make_campaign(seed: int, sigma: float) -> Campaign:
    """Resample the synthetic campaign's clicks, and bias each segment's pCTRs by a log-normal factor with `sigma`."""
    rng = np.random.default_rng(seed)
    errors = rng.lognormal(0, sigma, SEGMENTS + 1)

    def miscalibrate(log: Log) -> Log:
        segment = rng.integers(1, SEGMENTS + 1, len(log), np.uint32)
        biased = Log.of(np.minimum(log.pctr * errors[segment], 1), log.price, rng.random(len(log)) < log.pctr)
        return replace(biased, features={"segment": segment})

    return replace(
        SYNTHETIC_CAMPAIGN, train=miscalibrate(SYNTHETIC_CAMPAIGN.train), test=miscalibrate(SYNTHETIC_CAMPAIGN.test)
    )


run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
print(f"Simulated campaign 2997 at share 1/8, {SEGMENTS} segments, {run_count} runs: clicks of planner")
for sigma in (0, 0.5, 1):
    agents = Planner(), Planner(cold_start="segment")
    campaigns = ((seed, make_campaign(seed, sigma)) for seed in range(run_count))
    baseline, with_cold_start = np.array(
        [[replay(campaign, agent, "1/8", seed=seed)["clicks"] for agent in agents] for seed, campaign in campaigns]
    ).T
    low, high = np.array(compute_mean_interval(with_cold_start - baseline)) / baseline.mean()
    print(
        f"errors of spread {sigma}: {baseline.mean():.1f} as it is, {with_cold_start.mean():.1f} with cold start: "
        f"{with_cold_start.mean() / baseline.mean() - 1:+.1%} ({low:+.1%} to {high:+.1%})"
    )
