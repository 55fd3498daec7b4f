"""Studies: campaigns × agents × budgets × seeds, with confidence intervals, on one core, all cores or a cluster.

Start at `study.py`. A `plan` groups the runs into `jobs`, `executors` run them, `storage` persists their `records`,
and `summary` compares the agents using `estimates`. `pctr_models` compares pCTR models through a study.
"""

from rtbcore.studies.pctr_models import PctrComparison, compare_pctrs
from rtbcore.studies.study import Study, compare, for_validation, load_study

__all__ = ["PctrComparison", "Study", "compare", "compare_pctrs", "for_validation", "load_study"]
