"""A market in which three of our agents bid against each other and background bidders.

python examples/market.py
"""

import numpy as np

from bidders import Lin, Pid, Planner
from rtbcore import Live, Log

AUCTIONS, BUDGET, BATCH_SIZE = 100_000, 400_000, 50


def generate_logs(rng, agents):
    """Return a log for each of `agents`, with shared auctions and its own pCTRs and clicks."""
    base_ctr, background_price = rng.lognormal(-6, 0.5, AUCTIONS), rng.lognormal(4, 0.8, AUCTIONS).astype(int)
    pctrs = np.minimum(base_ctr * rng.lognormal(0, 0.8, (len(agents), AUCTIONS)), 1)
    return [Log.of(pctr, background_price, rng.random(AUCTIONS) < pctr) for pctr in pctrs]


def main():
    rng, agents = np.random.default_rng(0), (Lin(), Pid(), Planner())
    history, today = generate_logs(rng, agents), generate_logs(rng, agents)  # the prices exclude the other agents
    bidders = [Live(agent, log, BUDGET, AUCTIONS) for agent, log in zip(agents, history, strict=True)]
    for start in range(0, AUCTIONS, BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        bids = [live.bid(log.pctr[rows]) for live, log in zip(bidders, today, strict=True)]
        bids = np.array([*bids, today[0].price[rows]])
        winner, second_price = bids.argmax(axis=0), np.floor(np.sort(bids, axis=0)[-2])
        for index, (live, log) in enumerate(zip(bidders, today, strict=True)):
            live.observe(winner == index, second_price, log.click[rows])
    print("Simulated market")
    for live in bidders:
        totals = live.totals
        print(
            f"{live.agent.name:8} value {totals.value:6.1f}, {totals.clicks:3} clicks, spent {totals.cost / BUDGET:.1%}"
        )


if __name__ == "__main__":
    main()
