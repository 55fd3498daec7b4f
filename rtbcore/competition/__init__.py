"""Several agents in one market, under AuctionNet's rules, where rivals react to each other."""

from rtbcore.competition.compete import compete
from rtbcore.competition.standings import Standings
from rtbcore.competition.traffic import simulated_market

__all__ = ["Standings", "compete", "simulated_market"]
