"""Agents that need no gradient descent."""

from bidders.blind import Const, Rand
from bidders.bslb import Bslb
from bidders.cmdp import Cmdp
from bidders.logged import Logged
from bidders.pid import Pid
from bidders.planner import Planner
from bidders.rlb import Rlb, SsMdp
from bidders.static import Lin, Mcpc, Ortb1, Ortb2

__all__ = ["Bslb", "Cmdp", "Const", "Lin", "Logged", "Mcpc", "Ortb1", "Ortb2", "Pid", "Planner", "Rand", "Rlb", "SsMdp"]
