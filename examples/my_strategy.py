"""A strategy for AuctionNet's interface: rtb compete --agent examples/my_strategy.py:Thrifty,planner"""


class Thrifty:
    """Bids the target cost times each conversion probability, and less while its spend is ahead of schedule."""

    def __init__(self, budget=100.0, cpa=2.0):
        self.budget = self.remaining_budget = budget
        self.cpa = cpa

    def reset(self):
        self.remaining_budget = self.budget

    def bidding(self, step, pvalues, sigmas, past_pvalues, past_bids, past_auctions, past_impressions, past_costs):
        share_of_day_left = 1 - step / 48
        share_of_budget_left = self.remaining_budget / self.budget
        return self.cpa * pvalues * min(share_of_budget_left / share_of_day_left, 1.3)
