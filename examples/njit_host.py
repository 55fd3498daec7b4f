"""A simulator that is all compiled: it draws each hour's auctions, and paces λ around our kernel.

python examples/njit_host.py
"""

import numba
import numpy as np

from rtbcore import run_episode

HOURS, AUCTIONS, BUDGET = 24, 50_000, 2_000_000


@numba.njit
def simulate(rng):
    lam, budget_left, clicks = 1e-4, BUDGET, 0
    for hour in range(HOURS):
        pctr = np.minimum(rng.lognormal(-7, 1, AUCTIONS), 1.0)
        price = rng.lognormal(4 + 0.3 * np.sin(hour / 4), 0.8, AUCTIONS).astype(np.int32)
        click = rng.random(AUCTIONS) < pctr
        outcome = run_episode(pctr, price, click, lam, budget_left)
        budget_left, clicks = outcome.budget_left, clicks + outcome.clicks
        lam *= ((outcome.cost * (HOURS - hour - 1) + 1) / (budget_left + 1)) ** 0.4
    return BUDGET - budget_left, clicks


if __name__ == "__main__":
    cost, clicks = simulate(np.random.default_rng(0))
    print(f"Simulated day: {clicks} clicks, and spent {cost / BUDGET:.1%} of the budget")
