import numpy as np
import pytest
import torch

from learners import Dqn, Drlb, Sac, from_policy, train
from learners.rl.experience import MultiStepReturns
from learners.rl.network import Networks
from learners.rl.policy import compute_action_scores, select_checkpoint
from learners.rl.updates import DeepQLearningWithRewardNet
from rtbcore import PROTOCOLS, InputError, Task, param, replay
from rtbcore.hindsight.lambda_index import build_index
from rtbcore.training.simulator import FlightBatch, Simulator
from tests import reference


@pytest.mark.slow
@pytest.mark.parametrize("learner", [Sac, Dqn])
def test_default_learner_under_shifted_prices_gains_ten_points_by_training(learner):
    campaign = reference.make_random_campaign(rows=50_000, price_factor=0.5)
    trained = replay(campaign, learner(), "1/16")
    untrained = replay(campaign, learner().make_untrained_copy(trained.agent.weights), "1/16")
    assert trained["share_of_optimum"] > max(0.98, untrained["share_of_optimum"] + 0.1)
    assert trained["share_of_budget"] > 0.97


@pytest.mark.slow
def test_training_with_same_seed_is_reproducible():
    campaign = reference.make_random_campaign()
    threads = torch.get_num_threads()
    first, repeated, other = (replay(campaign, Sac(updates=150), seed=seed) for seed in (3, 3, 4))
    assert first.episodes.tobytes() == repeated.episodes.tobytes()
    # The curves, since so short a training may keep its untrained start, which is the same for every seed.
    assert first.agent.learning_curve == repeated.agent.learning_curve != other.agent.learning_curve
    assert torch.get_num_threads() == threads


@pytest.mark.slow
def test_stacked_networks_and_adam_match_pytorch():
    networks = Networks(2, [3, 5, 2], np.random.default_rng(0))
    torch_network = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.ReLU(), torch.nn.Linear(5, 2))
    for torch_weight, weight in zip(torch_network.parameters(), networks.copy_policy_weights(), strict=True):
        torch_weight.data = torch.tensor(weight.T.squeeze())
    adam = torch.optim.Adam(torch_network.parameters(), 0.01)
    x = torch.randn(16, 3, generator=torch.Generator().manual_seed(0))
    for _ in range(20):
        adam.zero_grad()
        (torch_network(x) - 1).square().sum().backward()
        adam.step()
        networks.take_gradient_step((networks(x) - 1).square().sum(), 0.01)
    scores = compute_action_scores(networks.copy_policy_weights(), x.numpy())
    assert scores == pytest.approx(torch_network(x).detach().numpy(), abs=1e-4)


def measure_gap_closed(campaign, agent):
    """Return the share of the gap between holding λ₀ and the optimum that a training with seed 0 closes."""
    trained = replay(campaign, agent, "1/32", seed=0)
    held = replay(campaign, agent.make_fixed_lambda_baseline(trained.agent.weights), "1/32")["share_of_optimum"]
    return (trained["share_of_optimum"] - held) / (1 - held)


@pytest.mark.slow
@pytest.mark.parametrize("learner", [Drlb, Sac, Dqn])
def test_paper_recipe_with_wrong_lam0_recovers_on_generated_log(learner):
    agent = learner(recipe="paper", lam0_factor=2)
    assert measure_gap_closed(reference.make_random_campaign(rows=50_000), agent) >= 0.5


def build_simulator(agent):
    task = Task(reference.make_random_campaign().train, PROTOCOLS["whole"], 20_000, 40_000)
    return Simulator(task, agent.make_simulator_options(task))


@pytest.mark.parametrize("learner", [Dqn, Drlb])
def test_lam0_factor_applies_in_training_and_replay(learner):
    default, scaled = (learner(updates=1, lam0_factor=factor) for factor in (1, 3))
    in_training = [FlightBatch(build_simulator(agent), [np.random.default_rng(0)]).stats for agent in (default, scaled)]
    assert in_training[1]["lam0"] == pytest.approx(3 * in_training[0]["lam0"])
    in_replay = [replay(reference.make_random_campaign(), agent).episodes["lam"][0, 0] for agent in (default, scaled)]
    assert in_replay[1] == pytest.approx(3 * in_replay[0])


def test_multiplier_actions_with_default_lam0_spend_budget():
    result = replay(reference.make_random_campaign(), Dqn(actions="multipliers", updates=20))
    lams = result.episodes["lam"][0]
    assert set((lams[1:] / lams[0]).round(6)) <= {1.4, 1.6, 1.8, 2.0, 2.2, 2.4, 2.6}
    assert result["share_of_budget"] > 0.9


def test_older_policy_keeps_lam0_and_loads_with_unsupported_drlb_reward(tmp_path):
    with pytest.raises(InputError, match="reward"):
        Drlb(reward="regret")
    policy = train(Drlb(actions="multipliers", updates=1), reference.make_random_campaign())
    del policy.params["lam0_factor"]
    policy.params["reward"] = "regret"
    policy.save(tmp_path / "old.safetensors")
    assert from_policy(tmp_path / "old.safetensors").lam0_factor == 1


def test_checkpoints_are_scored_on_held_out_rows(monkeypatch):
    campaign = reference.make_random_campaign()
    indexed = []

    def record_rows(log, *args):
        indexed.append(log.pctr)
        return build_index(log, *args)

    monkeypatch.setattr("rtbcore.training.simulator.build_index", record_rows)
    train(Dqn(recipe="paper", updates=1), campaign)
    training_rows, held_out = indexed
    assert np.array_equal(training_rows, campaign.train.pctr[:16_000])
    assert np.array_equal(held_out, campaign.train.pctr[16_000:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "names"),
    [
        (Sac(updates=40), {"q", "actor"}),
        (Sac(recipe="paper", updates=40), {"q", "v", "actor"}),
        (Drlb(updates=40), {"q", "reward"}),
    ],
)
def test_callback_receives_scores_and_losses(agent, names):
    checkpoints = []
    policy = train(agent, reference.make_random_campaign(), callback=checkpoints.append)
    assert [(checkpoint.updates, checkpoint.score) for checkpoint in checkpoints] == policy.curve
    for checkpoint in checkpoints[1:]:
        assert set(checkpoint.losses) == names
        assert checkpoint.losses["q"] > 0


@pytest.mark.slow
def test_training_without_improvement_holds_lam0_and_reports_it(rtb, log_file, tmp_path):
    failing = ["--log", log_file, "--agent", "dqn", "--set", "recipe=paper", "--set", "updates=1"]
    out = tmp_path / "policy"
    assert "no better than holding λ₀" in rtb("train", *failing, "--out", out).out
    assert rtb("train", *failing, "--out", out, "--json").json["beats_start"] is False
    assert len(set(replay(reference.make_random_campaign(seed=1), from_policy(out)).episodes["lam"][0])) == 1
    assert "no better here than holding λ₀" in rtb("replay", *failing).out
    assert rtb("replay", *failing, "--json").json["beats_holding_lam0"] is False

    learning = ["--log", log_file, "--agent", "dqn", "--set", "lam0_factor=3", "--set", "updates=300"]
    result = rtb("replay", *learning, "--json").json
    assert result["beats_holding_lam0"] is True
    assert result["untrained_share_of_optimum"] < result["share_of_optimum"]
    assert f"{result['untrained_share_of_optimum']:.1%}" in rtb("replay", *learning).out.split("before training")[1]


def test_multi_step_returns_sum_discounted_rewards_until_flight_end():
    returns = MultiStepReturns(step_count=2, gamma=0.5)
    completed = [returns.add(t, t, np.array([reward]), done=t == 2) for t, reward in enumerate([1.0, 2.0, 4.0])]
    summed = [[(past.actions, past.rewards.item(), past.discount) for past in step] for step in completed]
    assert summed == [[], [(0, 2.0, 0.25)], [(1, 4.0, 0.0), (2, 4.0, 0.0)]]


def test_drlb_with_multimodal_q_raises_epsilon():
    drlb = DeepQLearningWithRewardNet(Drlb().make_training_settings(), 7, 4, np.random.default_rng(0))
    q = np.array([[1, 3, 2, 1], [3, 1, 2, 0], [1, 2, 3, 4]])
    assert drlb.compute_epsilon(q, share_done=0.9).tolist() == [0.05, 0.5, 0.05]


@pytest.mark.slow
@pytest.mark.parametrize("parent", [Sac, Dqn, Drlb])
def test_learner_subclass_trains_like_parent_and_its_policy_loads(parent, tmp_path):
    class Subclass(parent):
        pass

    campaign = reference.make_random_campaign()
    expected, actual = (train(learner(updates=6), campaign) for learner in (parent, Subclass))
    assert actual.record() == expected.record() and len({score for _, score in actual.curve}) > 1
    actual.save(tmp_path / "policy")
    episodes = replay(campaign, from_policy(tmp_path / "policy")).episodes
    assert episodes.tobytes() == replay(campaign, Subclass(updates=6)).episodes.tobytes()


def test_policy_of_subclass_with_extra_parameter_loads():
    class Subclass(Sac):
        gain: float = param(2.0, "not one of Sac's")

    policy = train(Subclass(updates=1, units=8), reference.make_random_campaign())
    assert from_policy(policy).units == 8
    assert policy.params == Sac(updates=1, units=8).params()


def test_train_does_not_modify_agent():
    agent = Sac(updates=1, c=40)
    before = dict(vars(agent))
    train(agent, reference.make_random_campaign())
    assert agent.trained(reference.make_random_campaign(), PROTOCOLS["whole"], seed=0).weights
    assert vars(agent) == before


def test_default_recipe_uses_plan_only_if_asked():
    task = Task(reference.make_random_campaign().train, PROTOCOLS["whole"], 20_000, 40_000)
    assert not any(learner().make_simulator_options(task).needs_plan for learner in (Sac, Dqn))
    assert Sac(actions="plan").state == "forecast"
    assert Sac(actions="plan", state="level-aware").state == "level-aware"


@pytest.mark.parametrize(
    ("scores", "expected"), [([0.8, 0.99, 0.988, 0.9], 2), ([0.9, 0.899, 0.9], 0), ([0.9, 0.901, 0.899], 1)]
)
def test_select_checkpoint_takes_latest_near_best_that_beats_untrained(scores, expected):
    assert select_checkpoint(list(enumerate(scores))) == expected
