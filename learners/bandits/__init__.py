"""Ad selection as a multi-armed bandit: Bayesian ranking, bandit agents, simulation and off-policy evaluation."""

from learners.bandits.ad_files import read_ads
from learners.bandits.agent import AD_AGENTS, AdAgent
from learners.bandits.off_policy import evaluate_logged
from learners.bandits.ranking import AdRanking, rank_ad_rows, rank_ads
from learners.bandits.runs import AdRuns, run_ads, simulate_onward

__all__ = [
    "AD_AGENTS",
    "AdAgent",
    "AdRanking",
    "AdRuns",
    "evaluate_logged",
    "rank_ad_rows",
    "rank_ads",
    "read_ads",
    "run_ads",
    "simulate_onward",
]
