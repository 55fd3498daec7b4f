"""Replay real-time-bidding logs under one set of rules. Importing this loads NumPy and Numba only."""

from rtbcore.agents.base import Agent, AuctionAgent, BatchAgent, EpisodeAgent
from rtbcore.agents.parameters import param
from rtbcore.agents.state import Flight, Outcomes, State
from rtbcore.agents.task import Task
from rtbcore.auction.clearing import Clearing, clear
from rtbcore.auction.formulas import LINEAR, ORTB1, ORTB2, Formula
from rtbcore.auction.rules import Rules
from rtbcore.auction.run_episode import Outcome, run_episode
from rtbcore.auction.totals import Totals
from rtbcore.backtest.check import check_agent
from rtbcore.backtest.replay import rehearse, replay
from rtbcore.backtest.result import Result
from rtbcore.backtest.sweep import sweep
from rtbcore.hindsight.optimum import optimum
from rtbcore.hindsight.spend_curve import spend_curve
from rtbcore.live import Live, Pacer
from rtbcore.model.bid_log import as_bid_log
from rtbcore.model.log import Campaign, Log, Summary
from rtbcore.model.requests import Requests
from rtbcore.prices.model import PriceModel
from rtbcore.prices.quality import price_quality
from rtbcore.protocols.budget import Budget
from rtbcore.protocols.protocol import PROTOCOLS, Protocol, make_protocol
from rtbcore.utils.errors import InputError

__all__ = [
    "LINEAR",
    "ORTB1",
    "ORTB2",
    "PROTOCOLS",
    "Agent",
    "AuctionAgent",
    "BatchAgent",
    "Budget",
    "Campaign",
    "Clearing",
    "EpisodeAgent",
    "Flight",
    "Formula",
    "InputError",
    "Live",
    "Log",
    "Outcome",
    "Outcomes",
    "Pacer",
    "PriceModel",
    "Protocol",
    "Requests",
    "Result",
    "Rules",
    "State",
    "Summary",
    "Task",
    "Totals",
    "as_bid_log",
    "check_agent",
    "clear",
    "make_protocol",
    "optimum",
    "param",
    "price_quality",
    "rehearse",
    "replay",
    "run_episode",
    "spend_curve",
    "sweep",
]
