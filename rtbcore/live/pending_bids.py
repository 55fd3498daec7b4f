"""The bids that have an id: which await a notice, how much budget they hold, and when each id expires."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from rtbcore.live.config import LiveConfig
from rtbcore.live.inputs import BidId
from rtbcore.model.requests import Requests

# A bid's status. The numbers are part of the stored format.
OUTSTANDING = 0
NOT_WON = 1  # by a loss notice; a win notice may still follow
WON = 2
TIMED_OUT = 3

# Bids that expire with no notice are sampled, in order to measure delays longer than their lifetime. Each level keeps
# the latest one to two times SAMPLE_SIZE, and passes one in SAMPLE_STRIDE of the older ones to the next level.
SAMPLE_SIZE = 4096
SAMPLE_STRIDE = 4
SAMPLE_LEVELS = 9
# In dense traffic, bids expire in batches, which is faster: this many per timeout, and at least one per interval.
EXPIRY_BATCHES = 256
MAX_EXPIRY_INTERVAL = 1000  # milliseconds


@dataclass(slots=True)
class Bid:
    """One bid. Times are those of `Clock.elapsed`."""

    id: BidId
    time: int
    pctr: float
    offer: float  # as the agent is shown it
    hold: int  # the whole ticks that were sent to the exchange; 0 if there was no bid
    period: int  # the budget period that pays for it
    status: int = OUTSTANDING
    clicked: bool = False  # a click may arrive before the win notice
    win_time: int = 0
    request: Requests | None = None  # set if the agent is to be shown it again


@dataclass
class NoticeCounts:
    """The notices that were missing, late, repeated or unmatched."""

    timed_out: int = 0  # bids with no notice within the timeout
    late_wins: int = 0  # booked after the bid had counted as lost
    repeated: int = 0
    unknown: int = 0  # for an id that has expired or was never bid; a win among them is booked


class PendingBids:
    """Each bid passes through queues in time order, so that timeouts and expiry need no search.

    Attributes:
        recent: The bids within their timeout, whatever their status.
        losses: The older bids that had not won at their timeout.
        wins: The bids that won, in the order of their notices.
        samples: By level, the sampled bids that expired with no notice.
        held: The ticks that the outstanding bids of `period` hold.
        timed_out: The ticks offered, in any period, by the bids that timed out and still have no notice.
        next_expiry: The time after which `expire` must be called again.
    """

    def __init__(self, config: LiveConfig) -> None:
        self.timeout = config.timeout
        self.loss_lifetime = config.timeout + config.remember_losses
        self.win_lifetime = config.remember_wins
        self.by_id: dict[BidId, Bid] = {}
        self.recent: deque[Bid] = deque()
        self.losses: deque[Bid] = deque()
        self.wins: deque[Bid] = deque()
        self.samples: list[dict[BidId, Bid]] = [{} for _ in range(SAMPLE_LEVELS)]
        self.counts = NoticeCounts()
        self.period = 0
        self.held = 0
        self.timed_out = 0
        self.next_expiry = 0

    def add(self, id: BidId, time: int, pctr: float, offer: float, hold: int, request: Requests | None) -> None:
        """Enter a new bid, which holds `hold` ticks."""
        bid = self.by_id[id] = Bid(id, time, pctr, offer, hold, self.period, OUTSTANDING, False, 0, request)
        self.recent.append(bid)
        self.held += hold

    def set_status(self, bid: Bid, status: int) -> None:
        """Give `bid` the `status` of its notice, and release what it held."""
        if bid.status == OUTSTANDING:
            if bid.period >= self.period:
                self.held -= bid.hold
        elif bid.status == TIMED_OUT:
            self.timed_out -= bid.hold
        bid.status = status

    def take_sampled_bid(self, id: BidId) -> tuple[Bid | None, int]:
        """Remove the expired bid `id` from the sample, and return it and the number of bids that it represents."""
        for level, sample in enumerate(self.samples):
            if id in sample:
                return sample.pop(id), SAMPLE_STRIDE**level
        return None, 0

    def expire(self, now: int, on_timeout: Callable[[Bid], None] | None) -> None:
        """Time out the bids that are due at `now`, passing each to `on_timeout`, and delete the expired ids."""
        recent = self.recent
        losses = self.losses
        due = now - self.timeout
        oldest = recent[0].time if recent else now
        wait = self.timeout // EXPIRY_BATCHES if oldest < due else oldest - due
        self.next_expiry = now + min(wait, MAX_EXPIRY_INTERVAL)
        while recent and recent[0].time < due:
            bid = recent.popleft()
            if bid.status != WON:
                losses.append(bid)
                if bid.status == OUTSTANDING:
                    bid.status = TIMED_OUT
                    self.timed_out += bid.hold
                    if bid.period >= self.period:
                        self.held -= bid.hold
                    self.counts.timed_out += 1
                    if on_timeout:
                        on_timeout(bid)

        due = now - self.loss_lifetime
        while losses and losses[0].time < due:
            bid = losses.popleft()
            if bid.status != WON:
                del self.by_id[bid.id]
                if bid.status == TIMED_OUT and bid.hold:
                    bid.request = None
                    self.samples[0][bid.id] = bid

        wins = self.wins
        due = now - self.win_lifetime
        while wins and wins[0].win_time < due:
            del self.by_id[wins.popleft().id]

    def thin_samples(self) -> None:
        """Bound the size of each level of `samples`."""
        for level, sample in enumerate(self.samples):
            if len(sample) >= 2 * SAMPLE_SIZE:
                ids, bids = list(sample), list(sample.values())  # A list of pairs would trigger garbage collections.
                self.samples[level] = dict(zip(ids[-SAMPLE_SIZE:], bids[-SAMPLE_SIZE:], strict=True))
                if level + 1 < SAMPLE_LEVELS:
                    older = slice(0, -SAMPLE_SIZE, SAMPLE_STRIDE)
                    self.samples[level + 1].update(zip(ids[older], bids[older], strict=True))

    def set_period(self, period: int) -> None:
        """Hold budget only for the bids of `period`, and for those of later periods that the clock has reverted."""
        self.period = period
        self.held = sum(bid.hold for bid in self.recent if bid.status == OUTSTANDING and bid.period >= period)
