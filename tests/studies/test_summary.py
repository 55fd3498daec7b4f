"""A summary's intervals and verdicts."""

from dataclasses import replace

import numpy as np
import pytest

from bidders import Lin, Planner, Rand
from cli.views.study import format_verdicts
from rtbcore import Campaign, replay
from rtbcore.studies import Study
from tests import reference


def test_summary_of_similar_agents_reports_no_difference(campaigns):
    agents = {"a": Rand(amount=60), "b": Rand(amount=60.1), "planner": Planner()}
    lines = format_verdicts(Study.run(campaigns, agents, ["1/4"], 5).summary_rows())
    assert lines[0].startswith("planner beats")
    assert "are indistinguishable in expected clicks and observed clicks" in lines[1]


@pytest.mark.slow
def test_summary_intervals_in_simulation_have_nominal_coverage():
    """Resample clicks and seeds in each trial, for agents whose expected clicks are known analytically."""
    base = reference.make_random_campaign(rows=12_000)
    pctr = base.test.pctr.astype(float)
    rand_clicks = pctr @ np.maximum(1 - base.test.price / 90, 0)  # the expected clicks of each agent
    lin_clicks = replay(base, Lin(b0=60), 1)["value"]
    rng = np.random.default_rng(0)
    covered = []
    true_values = {"share_of_optimum": rand_clicks / pctr.sum(), "clicks": rand_clicks}
    for trial in range(400):
        campaign = Campaign("x", base.train, replace(base.test, click=(rng.random(len(pctr)) < pctr).astype(np.uint8)))
        study = Study.run(campaign, [Rand(amount=90), Lin(b0=60)], [2], range(3 * trial, 3 * trial + 3), jobs=1)
        row = next(row for row in study.summary_rows() if row["agent"] == "rand")
        intervals = [row[f"{key}_interval"] for key in true_values] + [row["versus_baseline"]["clicks_interval"]]
        covered.append(
            [
                low <= x <= high
                for (low, high), x in zip(intervals, [*true_values.values(), rand_clicks - lin_clicks], strict=True)
            ]
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95] * 3, abs=0.03)
