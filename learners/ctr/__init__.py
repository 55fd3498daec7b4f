"""Click models: pCTRs from a log's features or from its own pCTRs, and lookalike scores from the user's features."""

from learners.ctr.metrics import quality
from learners.ctr.scores import with_lookalike, with_pctr, with_recalibrated_pctr

__all__ = ["quality", "with_lookalike", "with_pctr", "with_recalibrated_pctr"]
