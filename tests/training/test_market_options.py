from dataclasses import replace

import numpy as np
import pytest

from learners import Sac, train
from rtbcore import Campaign, Task, make_protocol, optimum, replay
from rtbcore.training.observation import get_observation_names
from rtbcore.training.simulator import FlightBatch, Simulator, SimulatorOptions
from tests import reference

LOG = reference.make_random_campaign(rows=20_000).train
BUDGET = LOG.cost // 8
STATIONARY = SimulatorOptions(is_randomized=False, drift=False, observation="forecast", actions="plan")
PLANNED_ACTION = 5


def run_flights(task, flight_count=1, options=STATIONARY):
    """Follow the plan to the end, and return the batch and its observations."""
    batch = FlightBatch(Simulator(task, options), [np.random.default_rng(seed) for seed in range(flight_count)])
    observations = []
    while not batch.done:
        observations.append(batch.observations)
        batch.step(np.full(flight_count, PLANNED_ACTION))
    return batch, np.array(observations)


@pytest.mark.slow
@pytest.mark.parametrize("state", ["forecast", "level-aware"])
@pytest.mark.parametrize("delay", [0, 3])
def test_observations_in_simulator_and_replay_of_same_rows_match(delay, state):
    protocol = make_protocol(delay=delay)
    batch, simulated = run_flights(Task(LOG, protocol, len(LOG), BUDGET), 1, replace(STATIONARY, observation=state))
    replayed = []

    class PlanFollower(Sac):
        def _select_greedy_action(self, observation):
            replayed.append(observation)
            return PLANNED_ACTION

    agent = PlanFollower(formula="linear", actions="plan", state=state)
    agent.weights = [np.zeros(1)]
    rows = np.roll(np.arange(len(LOG)), -200 * batch.schedule["first_chunk"][0, 0])
    test = replace(LOG[rows], click=np.zeros_like(LOG.click))
    result = replay(Campaign("same", LOG, test), agent, "1/8", protocol)
    with_feedback = [0, *range(delay + 1, 100)]
    assert np.array(replayed) == pytest.approx(simulated[with_feedback, 0], abs=0.02)
    assert result["value"] == pytest.approx(batch.accounts["value_won"][0], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 3])
def test_simulator_under_cap_keeps_it_and_nears_optimum(delay):
    uncapped = optimum(LOG, BUDGET)
    cap = 0.6 * uncapped.cost / uncapped.value
    batch, _ = run_flights(Task(LOG, make_protocol(max_cpc=cap / 1000, delay=delay), len(LOG), BUDGET), flight_count=4)
    spent = batch.budgets - batch.accounts["budget_left"]
    assert spent / batch.accounts["value_won"] == pytest.approx(cap, rel=0.03)
    assert batch.compute_shares_of_optimum() == pytest.approx(1, abs=0.04)


@pytest.mark.slow
def test_simulator_under_daily_has_uneven_episodes_and_estimates_the_rest():
    traffic = np.linspace(20, 380, 100)
    batch, _ = run_flights(Task(LOG, make_protocol(), len(LOG), BUDGET, traffic=traffic), flight_count=64)
    auctions = batch.schedule["chunk_count"] * batch.simulator.chunk_length
    assert auctions.mean(axis=0) == pytest.approx(traffic, rel=0.12, abs=15)
    assert (batch.state.auctions_left[0] == len(LOG)).all()
    assert auctions.sum(axis=1).std() > 0.1 * len(LOG)
    assert batch.state.auctions_left[50] == pytest.approx(auctions[:, 50:].sum(axis=1), rel=0.15)
    assert batch.compute_shares_of_optimum().mean() > 0.98


@pytest.mark.slow
def test_train_without_delay_or_cap_zeroes_their_input_weights():
    first_layer = train(Sac(updates=100), reference.make_random_campaign()).weights[0]
    assert first_layer.any(axis=1).tolist() == [True] * (len(first_layer) - 1) + [False]


@pytest.mark.parametrize("delay", [0, 3])
def test_paired_step_equals_separate_steps_and_continues_from_first_action(delay):
    task = Task(LOG, make_protocol(delay=delay), len(LOG), BUDGET)
    simulator = Simulator(task, SimulatorOptions(observation="level-aware", actions="plan"))
    pairs = np.random.default_rng(0).integers(11, size=(8, 5, 2))

    def run(actions):
        batch = simulator.start_flights([np.random.default_rng(seed) for seed in range(5)])
        return batch, [batch.step(step_actions) for step_actions in actions][-1]

    paired, paired_rewards = run(pairs)
    for branch in (0, 1):
        single, rewards = run([*pairs[:-1, :, 0], pairs[-1, :, branch]])
        assert paired_rewards[:, branch] == pytest.approx(rewards, abs=1e-6)
        assert paired.next_observations[:, branch] == pytest.approx(single.observations)


def test_level_aware_observation_with_scaled_pctrs_and_lambda_is_unchanged():
    """Hold λ, on the log and on a copy with a quarter of its pCTRs and of its λ₀."""
    observed = []

    class Holder(Sac):
        def _select_greedy_action(self, observation):
            observed.append(observation)
            return 7

    for factor in (1, 0.25):
        agent = Holder(formula="linear", lam0_factor=factor)
        agent.weights = [np.zeros(1)]
        test = replace(LOG, pctr=LOG.pctr * np.float32(factor), click=np.zeros_like(LOG.click))
        replay(Campaign("scaled", LOG, test), agent, "1/8")
    logged, scaled = np.reshape(observed, (2, 100, -1))[:, 1:]
    names = np.array(get_observation_names("level-aware"))
    # λ₀ itself has moved, so the entries that compare with it differ.
    is_compared = np.isin(names, ["log_lam", "paid_share_short", "paid_share_long"])
    assert scaled[:, ~is_compared] == pytest.approx(logged[:, ~is_compared], abs=1e-3)
    roots = np.sqrt(LOG.pctr).reshape(100, -1).mean(axis=1)
    assert logged[:, names == "log_lam"].ravel() == pytest.approx(-2 * np.log(roots / roots.mean())[:-1], abs=1e-4)


@pytest.mark.slow
def test_train_command_with_market_options_records_them(rtb, log_file, tmp_path):
    market = "--delay", "3", "--max-cpc", "2"
    agent = "--agent", "sac", "--set", "updates=20"
    record = rtb("train", "--log", log_file, *agent, *market, "--out", tmp_path / "p", "--json").json
    assert record["protocol"] == "whole, max CPC 2, delay 3"
