"""Compilation and imports before the first request, which would otherwise wait for them."""

import contextlib
import copy
from dataclasses import replace

import numpy as np

from rtbcore.agents.base import AuctionAgent
from rtbcore.agents.loading import is_built_in
from rtbcore.auction.bid_loop import compile_bid
from rtbcore.auction.formulas import Formula, write_bids
from rtbcore.data.logs.hashing import feature_code
from rtbcore.live.bid_kernels import submit_batch
from rtbcore.live.clock import Clock
from rtbcore.live.inputs import parse_requests
from rtbcore.live.pending_bids import PendingBids
from rtbcore.live.session import Session
from rtbcore.model.log import Log
from rtbcore.utils.time_zones import DAY

SAMPLE_PCTR = 0.001
SAMPLE_TIME = 1_700_000_000_000
SAMPLE_EPISODES = 3  # an agent's first decision takes other code paths than those that follow an outcome


def warm_up(session: Session) -> None:
    """Call each compiled function that a bid may need. The state of `session` is unchanged."""
    submit_batch(np.ones(1), np.zeros(1), 1, tuple(session.task.rules))
    for dtype in (np.float32, np.float64):
        write_bids(np.ones(1, dtype), 1.0, Formula(), np.empty(1))
    train = session.task.train
    if session.scheduler.plain_formula is None and isinstance(train, Log) and train.features:
        with contextlib.suppress(ImportError):  # A host that passes only codes needs no pyarrow.
            feature_code("any text")

    agent = session.agent
    with contextlib.suppress(Exception):  # What fails here fails again on a real request, with its own message.
        if is_built_in(agent):
            _run_sample_episodes(copy.copy(session))
        elif isinstance(agent, AuctionAgent):  # A user's Python code is shown no synthetic request.
            compile_bid(agent.bid)(SAMPLE_PCTR, 1, 1, agent.table)
        elif session.scheduler.single_shading:
            session.scheduler.single_shading.shading.shade_single_bid(SAMPLE_PCTR, {}, None, valuation=1.0)


def _run_sample_episodes(session: Session) -> None:
    """Bid on synthetic requests. `session` is a shallow copy, whose shared scheduler is reset afterwards."""
    session.clock = Clock()
    session.bids = PendingBids(session.config)
    time = (session.config.end or SAMPLE_TIME) - DAY
    segment_name = getattr(session.agent, "cold_start", None)
    segments = {segment_name: 1} if segment_name else {}
    request = parse_requests(SAMPLE_PCTR, time, None, floor=None, lookalike=0.5, segments=segments)
    try:
        for _ in range(SAMPLE_EPISODES):
            for floor in (None, np.ones(1, np.int64), np.ones(1)):
                bids = session.bid_on_batch(replace(request, floor=floor), ids=None, exact=False)
                session.observe_open_bids(bids >= 0, 0, False)
            if session.scheduler.single_shading:
                session.bid_on_request(SAMPLE_PCTR, time, None, {}, None)
                session.observe_open_bids(False, 0, False)
            session.scheduler.end_episode()
    finally:
        session.reset_scheduler()
