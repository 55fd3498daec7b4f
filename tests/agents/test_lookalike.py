from dataclasses import replace

import numpy as np
import pytest

from bidders import Ortb1, Pid, Planner
from learners import Sac, from_policy, train, with_lookalike
from rtbcore import Campaign, Formula, InputError, Rules, replay
from rtbcore.agents.lookalike import VARIANTS
from rtbcore.data import load_campaign
from tests import reference


@pytest.fixture(scope="module")
def campaign():
    original, rng = reference.make_random_campaign(rows=10_000), np.random.default_rng(9)
    train, test = (
        replace(log, lookalike=rng.normal(3, 2, len(log)).astype("f4")) for log in (original.train, original.test)
    )
    return Campaign("x", train, test)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_lookalike_each_variant_matches_reference(campaign, variant):
    scores, test, formula = campaign.train.lookalike.astype(float), campaign.test, Formula(1, 40.0)
    offset, scale = (scores.min(), np.ptp(scores)) if variant == "minmax" else (scores.mean(), scores.std())
    result = replay(campaign, Ortb1(c=40, lookalike=variant), "1/8")
    totals, lam, budget = np.zeros(4), result["params"]["lam"], result["budget"]
    for pctr, price, click, score in zip(
        *(c.tolist() for c in (test.pctr, test.price, test.click, test.lookalike)), strict=True
    ):
        weight = max((score - offset) / scale, 0)
        bid = (
            reference.compute_bid(pctr, lam, formula) * weight
            if variant == "bid"
            else reference.compute_bid(pctr * weight, lam, formula)
        )
        if (paid := reference.settle_auction(bid, price, budget - totals[2], Rules())) is not None:
            totals += 1, click, paid, pctr
    assert [result[key] for key in ("impressions", "clicks", "cost", "value")] == pytest.approx(totals)
    assert result["share_of_budget"] > 0.9  # λ was fitted with the weights


@pytest.mark.slow
def test_lookalike_pacers_and_learners_spend_budget(campaign):
    policy = train(Sac(lookalike="zscore", updates=800), campaign)
    base_input_count = train(Sac(updates=1), campaign).weights[0].shape[0]
    assert policy.weights[0].shape[0] == base_input_count + 1
    for agent in (Planner(lookalike="zscore"), Pid(lookalike="minmax"), from_policy(policy)):
        assert replay(campaign, agent, "1/8")["share_of_budget"] > 0.95


@pytest.mark.slow
def test_with_lookalike_synthetic_campaign_predicts_clicks_beyond_pctr():
    original = load_campaign("2997")
    test = with_lookalike(original).test
    np.testing.assert_array_equal(test.click, original.test.click)
    is_similar = test.lookalike > np.median(test.lookalike)
    assert test.click[is_similar].sum() > 2 * test.click[~is_similar].sum()
    assert test.pctr[is_similar].mean() == pytest.approx(test.pctr[~is_similar].mean(), rel=0.02)


def test_lookalike_without_scores_or_features_raises(rtb, log_file):
    with pytest.raises(InputError, match="with_lookalike"):
        replay(reference.make_random_campaign(), Planner(lookalike="zscore"))
    assert (
        "no features" in rtb("replay", "--log", log_file, "--agent", "lin", "--set", "lookalike=zscore", fails=True).err
    )
