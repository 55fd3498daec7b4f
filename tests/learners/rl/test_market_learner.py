"""`sac` under a soft target, where it takes the recipe market."""

from dataclasses import replace

import numpy as np
import pytest

from bidders import Planner
from learners import Dqn, Sac, from_policy, train
from rtbcore import Campaign, InputError, make_protocol, replay
from rtbcore.competition import compete, simulated_market
from rtbcore.training.market_observation import MarketObservation
from tests.training.test_market import EPISODES, make_log

PROTOCOL = make_protocol("auctionnet", episodes=EPISODES, max_cpc=15)
LOG = make_log(days=4, rows_per_episode=50)
CAMPAIGN = Campaign("days", LOG[:1800], LOG[1800:])


def make_untrained_sac(**params):
    """Return `sac` with the policy that training starts from, which holds λ₀."""
    return Sac(**params).make_fixed_lambda_baseline([np.zeros((len(MarketObservation._fields), 2)), np.zeros(2)])


@pytest.mark.slow
def test_default_sac_in_competition_beats_untrained_and_nears_planner():
    agents = {"sac": Sac(), "untrained": make_untrained_sac(), "planner": Planner()}
    standings = compete(agents, simulated_market(days=1, auctions=20_000, seed=3))
    shares = standings.frame().groupby("agent")["share_of_optimum"].mean()
    assert shares["sac"] > shares["untrained"] + 0.1
    assert shares["sac"] > shares["planner"] - 0.03


def test_sac_under_soft_target_trains_without_guard_and_saves_its_policy(tmp_path):
    result = replay(CAMPAIGN, Sac(updates=40, units=8), "1/16", PROTOCOL)
    assert (result.agent.recipe, result.agent.under_cap, result.agent.updates) == ("market", "free", 40)
    assert result.agent.weights[0].shape[1] == 8
    train(Sac(updates=40, units=8), CAMPAIGN, PROTOCOL).save(tmp_path / "policy")
    loaded = from_policy(tmp_path / "policy")
    assert replay(CAMPAIGN, loaded, "1/16", PROTOCOL).episodes.tobytes() == result.episodes.tobytes()
    with pytest.raises(InputError, match="recipe=market needs a soft target"):
        replay(CAMPAIGN, loaded, "1/16")


@pytest.mark.parametrize("agent", [Sac(actions="wide"), Sac(state="scale-free"), Sac(recipe="paper"), Dqn()])
def test_resolve_defaults_keeps_explicit_pacing_learner(agent):
    assert agent.resolve_defaults(PROTOCOL).params() == agent.params()


def test_pacing_policy_under_soft_target_keeps_its_recipe():
    agent = Sac(updates=1).trained(CAMPAIGN, make_protocol("whole"), 0)
    assert replay(CAMPAIGN, agent, "1/16", PROTOCOL).agent.under_cap == "guard"


@pytest.mark.parametrize("params", [{"drift": False}, {"return_steps": 3}, {"reward": "paper"}, {"lookalike": "p70"}])
def test_resolve_defaults_refuses_inapplicable_parameter_by_name(params):
    with pytest.raises(InputError, match=f"{next(iter(params))}=.* does not apply to recipe=market"):
        Sac(**params).resolve_defaults(PROTOCOL)


def test_market_state_without_market_recipe_raises():
    with pytest.raises(InputError, match="state=market needs sac with recipe=market"):
        Dqn(state="market")


def test_lam0_factor_scales_untrained_lambda():
    first, second = (
        replay(CAMPAIGN, make_untrained_sac(lam0_factor=factor), "1/16", PROTOCOL).episodes["lam"] for factor in (1, 2)
    )
    assert second == pytest.approx(2 * first) and len(np.unique(first)) == 1


@pytest.mark.parametrize(
    ("train_log", "options"),
    [
        (LOG[:1], {}),
        (LOG[100:400], {"delay": 2}),
        (replace(CAMPAIGN.train, pctr=np.zeros(1800, np.float32)), {}),
        (replace(CAMPAIGN.train, price=np.zeros_like(CAMPAIGN.train.price)), {}),
        (CAMPAIGN.train, {"episodes": 1}),
        (CAMPAIGN.train, {"auction": "first"}),
    ],
)
def test_sac_on_degenerate_market_gives_finite_curve_and_lambdas(train_log, options):
    campaign = Campaign("days", train_log, LOG[1900:2300])
    result = replay(campaign, Sac(updates=3), protocol=make_protocol(PROTOCOL, **options), money=20)
    assert np.isfinite(result.agent.learning_curve).all()
    assert 0 <= result["share_of_optimum"] <= 1
