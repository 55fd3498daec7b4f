"""The current time inside a host, estimated from request timestamps that may contain outliers.

A jump in the timestamps is either a pause in the traffic or an error. While all timestamps have been in order, the
clock follows a forward jump at once, as a replay does, and goes back if later timestamps contradict it. Any other
jump needs a majority vote of consecutive requests.
"""

from dataclasses import dataclass
from time import time_ns

from rtbcore.utils.time_zones import HOUR, SECOND

MAX_STEP = 300 * SECOND  # a larger difference between a timestamp and the clock is a jump
# The consecutive requests that always outvote the clock. Only an error calls for a backward jump, so it needs more.
FORWARD_VOTES = 100
BACKWARD_VOTES = 10_000
NANOSECONDS_PER_MILLISECOND = 1_000_000


@dataclass(slots=True)
class Clock:
    """All times are milliseconds.

    Attributes:
        now: The current time since 1970, or 0 before the first request. It decreases when a jump is reverted.
        elapsed: The monotonic time by which bids expire. It excludes isolated jumps, so an outlier expires no bid.
        votes_for: The requests that agreed with `now` since the last jump.
        votes_against: The consecutive requests that did not.
        jump_start, jump_end: The values of `now` before and after the last jump, or series of unconfirmed jumps.
        jump_length: That of the last single jump.
        votes_before_jump: The value of `votes_for` before the last jump.
        is_ordered: Whether forward jumps need no vote. A backward jump clears it, unless the wall clock confirms `now`,
            and a forward jump that wins its vote sets it again.
        wall_offset: The timestamps minus the wall clock, or None until a request with no timestamp needs it.
    """

    now: int = 0
    elapsed: int = 0
    votes_for: int = 0
    votes_against: int = 0
    jump_start: int = 0
    jump_end: int = 0
    jump_length: int = 0
    votes_before_jump: int = 0
    is_ordered: bool = True
    wall_offset: int | None = 0

    def read_wall_time(self) -> int:
        """Return the time of a request with no timestamp: the wall clock, continued from any earlier timestamps."""
        wall_time = _read_wall_clock()
        if self.wall_offset is None:
            self.wall_offset = (self.now or wall_time) - wall_time
        return wall_time + self.wall_offset

    def advance(self, time: int) -> bool:
        """Count a request's timestamp `time`, and return whether `now` has moved backward."""
        step = time - self.now
        if -MAX_STEP <= step <= MAX_STEP:
            if step > 0:
                self.now = time
                self.elapsed += step
            self.votes_for += 1
            self.votes_against = 0
            return False

        self.votes_against += 1
        if step > 0 and self._is_plausible_pause(time):
            self._apply_time_jump(time, is_provisional=True)
            return False
        if step < 0:
            is_reverted = self._revert_jump(time)
            self.is_ordered &= abs(self.now - _read_wall_clock()) <= MAX_STEP
            if is_reverted:
                return True
        if self.votes_against < min(self.votes_for, FORWARD_VOTES if step > 0 else BACKWARD_VOTES):
            return False
        self.is_ordered |= step > 0
        self._apply_time_jump(time, is_provisional=False)
        return step < 0

    @property
    def _is_confirmed(self) -> bool:
        """Whether the requests since the last jump outvote those before it."""
        return self.votes_for >= min(self.votes_before_jump, FORWARD_VOTES)

    def _is_plausible_pause(self, time: int) -> bool:
        """Return whether a forward jump to `time` needs no vote. A host in real time cannot pass the wall clock."""
        wall_time = _read_wall_clock()
        return self.is_ordered and not abs(self.now - wall_time) <= MAX_STEP < time - wall_time

    def _apply_time_jump(self, time: int, is_provisional: bool) -> None:
        if self.now - self.jump_end < MAX_STEP:  # Consecutive jumps are sparse traffic, whose bids must expire too.
            self.elapsed += min(max(self.jump_length, 0), HOUR)
        self.jump_length = time - (self.now or time)
        if self._is_confirmed or not is_provisional:
            self.jump_start = self.now or time
            self.votes_before_jump = self.votes_for if is_provisional else 0
            self.votes_for = 0
        self.jump_end = self.now = time
        self.votes_for += 1
        self.votes_against = 0

    def _revert_jump(self, time: int) -> bool:
        """Undo the last forward jump if it is unconfirmed, or if the earlier `time` continues from before it."""
        latest = min(self.jump_start + (self.now - self.jump_end) + MAX_STEP, self.jump_end - MAX_STEP)
        if self.votes_for < BACKWARD_VOTES and self.jump_start - MAX_STEP <= time < latest:
            self.now = max(time, self.jump_start)
        elif not self._is_confirmed:
            self.now = self.jump_start
        else:
            return False
        self.jump_start = self.jump_end = self.now
        self.votes_for = self.votes_before_jump + 1
        self.votes_against = self.votes_before_jump = self.jump_length = 0
        return True


def _read_wall_clock() -> int:
    return time_ns() // NANOSECONDS_PER_MILLISECOND
