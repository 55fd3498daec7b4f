from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bidders import Lin, Mcpc, Rlb
from learners import with_pctr
from learners.ctr.down_sampling import set_down_sampling
from learners.ctr.scores import quality, score_stored_campaign
from rtbcore import PROTOCOLS, Campaign, InputError, Log, replay
from rtbcore.agents.preparation import prepare_run
from rtbcore.data import load_campaign, save_campaign
from rtbcore.model.log import Tags

CLICK_RATE = 0.025
MEAN_PRICE = 50


def make_sampled_log(kept, seed, rows=300_000):
    rng = np.random.default_rng(seed)
    site = rng.integers(1, 5, rows).astype(np.uint32)
    click = rng.random(rows) < site / 100
    is_kept = click | (rng.random(rows) < kept)
    log = Log.of(np.zeros(is_kept.sum()), rng.integers(1, 100, is_kept.sum()), click[is_kept])
    return replace(log, pctr=np.empty(0, np.float32), features={"site": site[is_kept]})


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "test_kept"), [(0.1, 1), (0.1, 0.1), (0.02, 1)])
def test_down_sampling_with_distinct_click_rates_infers_sampled_splits(kept, test_kept):
    save_campaign("x", make_sampled_log(kept, seed=0), make_sampled_log(test_kept, seed=1))
    score_stored_campaign("x", kept=kept)
    score_stored_campaign("x")  # The stored rate persists.
    campaign = load_campaign("x")
    assert (campaign.train.facts.non_clicks_kept, campaign.test.facts.non_clicks_kept) == (kept, test_kept)
    assert quality(campaign.test)["calibration"] == pytest.approx(1, abs=0.1)


def test_down_sampling_with_ambiguous_click_rates_requires_sampled_argument():
    campaign = Campaign("x", make_sampled_log(0.8, seed=0), make_sampled_log(1, seed=1))
    with pytest.raises(InputError, match="`sampled=train` or `sampled=both`"):
        set_down_sampling(campaign, 0.8)
    assert set_down_sampling(campaign, 0.8, "train").test.facts.non_clicks_kept == 1


def test_task_on_sampled_training_split_has_unsampled_ctr_and_cpc():
    campaign = set_down_sampling(Campaign("x", make_sampled_log(0.1, seed=0), make_sampled_log(1, seed=1)), 0.1)
    task = prepare_run(campaign, PROTOCOLS["whole"]).task
    assert task.ctr == pytest.approx(CLICK_RATE, rel=0.06)
    assert task.cost_per_click == pytest.approx(MEAN_PRICE / CLICK_RATE, rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("agent", [Mcpc(), Rlb()], ids=["mcpc", "rlb"])
def test_replay_with_both_splits_sampled_is_independent_of_declared_rate(agent):
    campaign = Campaign("x", make_sampled_log(0.05, seed=0), make_sampled_log(0.05, seed=1))
    uncorrected = replay(with_pctr(campaign), agent)
    corrected = replay(with_pctr(campaign, kept=0.05), agent)
    for key in ("share_of_optimum", "value", "calibration"):
        assert corrected[key] == pytest.approx(uncorrected[key], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("protocol", "kept"), [("whole", 0.1), ("whole", 0.03), ("daily", 0.1), ("daily", 0.4)])
def test_replay_with_sampled_training_split_matches_unsampled_budget_and_score(protocol, kept):
    def make_split(kept, seed):
        log = make_sampled_log(kept, seed)
        two_days = np.linspace(0, 2 * 86_400_000 - 1, len(log)).astype(np.int64)
        return replace(log, pctr=(log.features["site"] / 100).astype(np.float32), time=two_days)

    test = make_split(1, seed=1)
    unsampled = replay(Campaign("x", make_split(1, seed=0), test), Lin(), protocol=protocol)
    result = replay(
        set_down_sampling(Campaign("x", make_split(kept, seed=0), test), kept, "train"), Lin(), protocol=protocol
    )
    assert result["budget"] == pytest.approx(unsampled["budget"], rel=0.02)
    assert result["share_of_optimum"] == pytest.approx(unsampled["share_of_optimum"], abs=0.03)


def test_log_with_repeated_rows_keeps_tags():
    tags = Tags(np.array([0, 1, 3, 4, 4]), np.array([9, 1, 2, 3], np.uint32))
    log = replace(Log.of([0.5] * 4, [1, 2, 3, 4], [0] * 4), features={"tags": tags})[1:].repeat_rows(
        np.array([2, 0, 1])
    )
    assert log.price.tolist() == [2, 2, 4]
    assert log.features["tags"].offsets.tolist() == [0, 2, 4, 4]
    assert log.features["tags"].values.tolist() == [1, 2, 1, 2]


@pytest.mark.slow
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32 - 1))
def test_with_pctr_with_few_clicks_has_similar_variance_in_both_splits(seed):
    rng = np.random.default_rng(seed)
    click = np.zeros(20_000, np.uint8)
    click[rng.choice(10_000, 8, replace=False)] = 1
    log = replace(Log.of(click * 0, click + 1, click), features={"site": rng.integers(1, 50, 20_000).astype(np.uint32)})
    campaign = with_pctr(Campaign("x", log[:10_000], log[10_000:]))
    assert campaign.train.pctr.std() < 1.5 * campaign.test.pctr.std()
