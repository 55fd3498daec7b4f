import json
import math

import numpy as np
import pytest

from learners.bandits import AD_AGENTS, AdAgent, run_ads
from learners.bandits.runs import AGENT_STREAM, ENVIRONMENT_STREAM
from rtbcore import InputError
from rtbcore.data.datasets.ad_scenarios import resolve_click_rates
from rtbcore.stats.random_streams import create_stream, sample_uniform


@pytest.mark.parametrize(("delay", "batch"), [(0, 1), (7, 1), (0, 16), (30, 9)])
@pytest.mark.parametrize("name", AD_AGENTS)
def test_run_ads_with_delay_and_batch_matches_reference_implementation(name, delay, batch):
    seed = 3
    rates = resolve_click_rates("normal")
    environment_rng = create_stream(seed, 0, ENVIRONMENT_STREAM)
    agent = AdAgent(name, 10, impressions=700)
    agent.rng = create_stream(seed, 0, AGENT_STREAM)
    shown = []
    clicked = []
    delivered = 0
    for impression in range(700):
        if impression == 350:  # A state round trip must have no effect.
            agent = AdAgent.from_state(json.loads(json.dumps(agent.state())))
        ad = agent.select()
        shown.append(ad)
        clicked.append(sample_uniform(environment_rng) < rates[ad])
        batches_due = max(impression + 1 - delay, 0) // batch
        while delivered < batches_due * batch:
            agent.update(shown[delivered], clicked[delivered])
            delivered += 1

    runs = run_ads(name, rates, 700, 1, seed=seed, delay=delay, batch=batch)
    assert runs.ad_impressions[0].tolist() == np.bincount(shown, minlength=10).tolist()
    assert runs.clicks[0, -1] == sum(clicked)
    assert runs.regret[0, -1] == pytest.approx(sum(rates.max() - rates[shown]))


def test_run_ads_with_any_core_count_gives_same_result(monkeypatch):
    def run_on_cores(core_count):
        monkeypatch.setattr("learners.bandits.runs.count_cpu_cores", lambda: core_count)
        return run_ads("thompson", "uniform", 3000, 9, seed=4, drift=0.5).to_dict()

    assert run_on_cores(1) == run_on_cores(5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run_ads("thompson", [0.1, 1.5]), "ad 1 is 1.5"),
        (lambda: run_ads("thompson", [math.nan]), "between 0 and 1"),
        (lambda: run_ads("thompson", [[0, 1], [2, 0]], 2), "row 1, column 0"),
        (lambda: run_ads("thompson", [[0, 1]], 2), "at most"),
        (lambda: run_ads("nope", "normal"), "unknown ad agent"),
        (lambda: run_ads("ucb", "normal", epsilon=1), "no parameter epsilon"),
        (lambda: run_ads("epsilon-greedy", "normal", epsilon=2), "between 0 and 1"),
        (lambda: run_ads("ucb", "normal", batch=0), "`batch=` must be at least 1"),
        (lambda: run_ads("ucb", "normal", runs=10**6), "`runs=` .* with 10 ads"),
    ],
)
def test_run_ads_with_invalid_argument_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()
