import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtbcore import PROTOCOLS, Formula, Log, Task
from rtbcore.agents.lookalike import Lookalike
from rtbcore.training.sampling import LOG_STEP
from rtbcore.training.simulator import FlightBatch, Simulator, SimulatorOptions
from tests import reference


@pytest.mark.slow
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32), actions=st.lists(st.integers(2, 8), min_size=100, max_size=100))
def test_flight_matches_reference_replay_and_rewards_sum_to_regret(seed, actions):
    log = reference.make_random_campaign(rows=90_000).train
    simulator = Simulator(Task(log, PROTOCOLS["whole"], 90_000, 0), SimulatorOptions(is_randomized=True, drift=True))
    flights = FlightBatch(simulator, [np.random.default_rng(seed)])
    schedule = flights.schedule
    size = simulator.chunk_length
    whole = log[: len(log) // size * size]
    floored = np.maximum(whole.price, int(np.median(whole.price)))
    log = Log(np.tile(whole.pctr, 2), np.append(whole.price, floored), np.tile(whole.click, 2))
    budget = int(flights.budgets[0])

    budget_left = budget
    value_won = rewards = 0
    pctrs, prices = [], []
    for t, action in enumerate(actions):
        rewards += flights.step(np.array([action])).item()
        lam = flights.stats["lam"].item()
        episode = schedule[0, t]
        pctr_factor = np.float64(math.exp(LOG_STEP * episode["pctr_steps"]))
        price_factor = math.exp(LOG_STEP * episode["price_steps"])
        spent = 0
        for k in range(episode["chunk_count"]):
            rows = log[(episode["first_chunk"] + k) % (len(log) // size) * size :][:size]
            chunk_budget = int(budget_left / price_factor) - spent
            _, _, cost, value = reference.simulate_episode(
                rows.pctr * pctr_factor, rows.price, rows.click, lam * price_factor, chunk_budget
            )
            spent += cost
            value_won += value
            pctrs.append(rows.pctr * pctr_factor)
            prices.append(np.rint(rows.price * price_factor * 1000).astype(np.int64))
        budget_left -= round(spent * price_factor)
        assert flights.accounts["budget_left"][0] == budget_left
        assert flights.done == (t == 99)

    price = np.concatenate(prices)
    optimum_value = reference.compute_optimum(
        Log(np.concatenate(pctrs).astype(np.float32), price, np.zeros_like(price)), 1000 * budget
    )
    assert flights.accounts["value_won"][0] == pytest.approx(value_won, rel=1e-6)
    assert value_won - rewards * flights.accounts["reward_unit"][0] == pytest.approx(optimum_value, rel=2e-3)


@pytest.mark.parametrize("variant", ["zscore", "p70"])
def test_flight_with_lookalike_observes_weights_won(variant):
    scores = np.random.default_rng(9).normal(3, 2, 10_000).astype(np.float32)
    scored = replace(reference.make_random_campaign(rows=10_000).train, lookalike=scores)
    log = Lookalike(variant, scored).fold_weights(scored, Formula())
    options = SimulatorOptions(is_randomized=False, drift=False, lookalike=variant)
    simulator = Simulator(Task(log, PROTOCOLS["whole"], 10_000, 90_000), options)
    flights = FlightBatch(simulator, [np.random.default_rng(0)])
    flights.step(np.array([5]))

    rows = log[100 * flights.schedule["first_chunk"][0, 0] :][:100]
    won = rows.lookalike[rows.pctr / flights.stats["lam"][0] >= rows.price]
    expected = won.mean() if variant == "zscore" else np.percentile(won, 70, method="lower")
    index = simulator.observation_names.index("lookalike_weight")
    assert flights.observations[0, index] == pytest.approx(expected)
