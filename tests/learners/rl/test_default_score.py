import numpy as np
import pytest

from learners import Sac
from rtbcore import PROTOCOLS, replay
from tests.pacing.test_forecast import generate_suite


@pytest.mark.slow
def test_default_sac_on_generated_suite_keeps_its_score():
    runs = generate_suite()
    agent = Sac().trained(runs[0][0], PROTOCOLS["whole"], 0)
    score = np.mean([replay(campaign, agent, share)["share_of_optimum"] for campaign, share in runs])
    assert score > 0.990  # half a point below its score
