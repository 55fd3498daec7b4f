"""The overall level of the pCTRs. A new click model shifts it, with no information on prices."""

import math
from typing import ClassVar

import numpy as np

LEVEL_DECAY = 0.5  # decay factor of the sums per `LEVEL_ROWS` requests
LEVEL_ROWS = 500  # enough to estimate the level within a few per cent
LEVEL_DECIMALS = 2  # of the log level; more would depend on the summation order of a host's batches


class PctrLevel:
    """An exponentially weighted mean of log pCTR. All requests of one batch have the same weight."""

    SAVED_FIELDS: ClassVar = {"requests": "requests", "summed_logs": "summed_logs"}

    def __init__(self) -> None:
        self.requests = 0.0  # both sums decay
        self.summed_logs = 0.0

    @classmethod
    def from_pctr(cls, pctr: np.ndarray) -> "PctrLevel":
        """Create the level of the single batch `pctr`."""
        level = cls()
        level.observe(pctr)
        return level

    @property
    def mean_log(self) -> float:
        """The mean log pCTR; zero before any request is observed."""
        return self.summed_logs / self.requests if self.requests else 0.0

    def observe(self, pctr: np.ndarray) -> None:
        """Update the level with the batch `pctr`. Zeros have no logarithm, and are ignored."""
        positive = pctr if pctr.min(initial=1) > 0 else pctr[pctr > 0]  # masking is slower than the logs
        decay = LEVEL_DECAY ** (len(positive) / LEVEL_ROWS)
        self.requests = decay * self.requests + len(positive)
        self.summed_logs = decay * self.summed_logs + float(np.log(positive).sum(dtype=np.float64))

    def get_ratio_to(self, mean_log_pctr: float) -> float:
        """Return the ratio of recent pCTRs to those with the mean log `mean_log_pctr`; 1 before any are observed."""
        if not self.requests:
            return 1.0
        return math.exp(round(self.mean_log - mean_log_pctr, LEVEL_DECIMALS))
