import subprocess
import sys

import pytest

# In a process of its own, since other tests call these kernels with other types.
COUNT_SIGNATURES = """
from learners import Sac, train
from rtbcore.training import warm_up
from tests import reference

kernels = [value for value in vars(warm_up).values() if hasattr(value, "signatures")]
warm_up.compile_training_kernels()
print(*(len(kernel.signatures) for kernel in kernels))
train(Sac(updates=1), reference.make_random_campaign(rows=2000))
print(*(len(kernel.signatures) for kernel in kernels))
"""


@pytest.mark.slow
def test_training_after_warm_up_compiles_no_new_signature(pytestconfig):
    printed = subprocess.check_output([sys.executable, "-c", COUNT_SIGNATURES], cwd=pytestconfig.rootpath, text=True)
    after_warm_up, after_training = printed.splitlines()
    assert after_warm_up == after_training == "1 1 1 1 1"
