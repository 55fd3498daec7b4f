"""A study's runs are plain replays."""

from unittest.mock import Mock

import pytest

from bidders import Lin, Rand
from learners import Dqn, from_policy, train
from rtbcore import InputError, replay
from rtbcore.studies import Study, compare


@pytest.mark.slow
def test_study_runs_match_replays_and_train_once_per_seed(campaigns, monkeypatch):
    import learners.rl.training

    learn = Mock(wraps=learners.rl.training.learn)
    monkeypatch.setattr("learners.rl.training.learn", learn)
    agents = {"lin": Lin(), "rand": Rand(), "dqn": Dqn(updates=30)}
    frame = compare(campaigns[0], agents, ["1/32", 0.25], 2, jobs=1)
    assert (len(frame), learn.call_count) == (10, 2)
    for row in frame.to_dict("records"):
        expected = replay(campaigns[0], agents[row["agent"]], row["budget_label"], seed=row["seed"]).to_dict()
        assert {key: row[key] for key in expected} == expected


@pytest.mark.slow
def test_study_with_train_on_others_matches_policy_trained_on_others(campaigns):
    agents = {"dqn": Dqn(updates=10), "lin": Lin()}
    study = Study.run(campaigns, agents, seeds=[3], train_on_others=True, jobs=1)
    expected = []
    for campaign, other in (campaigns, reversed(campaigns)):
        policy = train(agents["dqn"], other, seed=3)
        expected += [replay(campaign, agent, seed=3).to_dict() for agent in (from_policy(policy), Lin())]
    assert study.runs == [result | {"budget_label": "1/32"} for result in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_on_others": True}, "at least two campaigns"),
        ({"jobs": 2, "scheduler": "unused"}, "`jobs=` or `scheduler=`"),
        ({"baseline": "sac"}, "not among the agents: lin"),
        ({"seeds": 0}, "needs a campaign, an agent, a budget and a seed"),
    ],
)
def test_compare_with_invalid_options_raises(campaigns, options, message):
    with pytest.raises(InputError, match=message):
        compare(campaigns[0], [Lin()], **options)
