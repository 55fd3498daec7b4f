import numpy as np
import pytest

from rtbcore import InputError
from rtbcore.competition import simulated_market
from rtbcore.competition.traffic import DYNAMICS


def measure_log_levels(dynamics, days=8):
    """Return the log of each advertiser's mean pCTR by step, through `days` consecutive days."""
    market = simulated_market(days - 1, auctions=10_000, dynamics=dynamics)
    means = [np.add.reduceat(day.pctr, day.step_starts[:-1], axis=1) / np.diff(day.step_starts) for day in market]
    return np.log(np.hstack(means))


def compute_autocorrelation(levels, lag):
    return np.corrcoef(levels[:, lag:].ravel(), levels[:, :-lag].ravel())[0, 1]


@pytest.fixture(scope="module")
def log_levels():
    return {dynamics: measure_log_levels(dynamics) for dynamics in DYNAMICS}


def test_simulated_market_matches_published_statistics():
    days = list(simulated_market(days=19, auctions=5000))
    pctr = np.array([day.pctr for day in days])
    assert pctr.shape == (20, 48, 5000)
    assert pctr.min() == 0
    assert pctr.mean() == pytest.approx(0.0005, rel=0.05)

    first_period = days[0].pctr[:, days[0].step_starts[16] : days[0].step_starts[24]]
    assert (first_period.std(axis=1) / first_period.mean(axis=1)).mean() == pytest.approx(0.5, abs=0.03)
    second_period = days[0].pctr[:, days[0].step_starts[24] : days[0].step_starts[32]]
    assert np.abs(np.log(first_period.mean(axis=1) / second_period.mean(axis=1))).mean() > 0.3

    by_two_hours = np.mean([np.diff(day.step_starts[::4]) for day in days], axis=0) / 50
    assert by_two_hours == pytest.approx([4.7, 1.5, 3.3, 8.6, 14, 12.9, 9.2, 8.6, 8.1, 7.5, 11, 10.6], rel=0.15)

    advertisers = days[0].advertisers
    assert np.bincount([advertiser.category for advertiser in advertisers]).tolist() == [8] * 6
    assert all(20 <= advertiser.budget <= 48.5 and 60 <= advertiser.max_cpc <= 130 for advertiser in advertisers)


@pytest.mark.parametrize("dynamics", DYNAMICS)
def test_simulated_day_depends_only_on_seed_and_day_number(dynamics):
    market = simulated_market(2, 480, dynamics=dynamics)
    assert np.array_equal(market[1].pctr, simulated_market(9, 480, dynamics=dynamics)[1].pctr)
    assert not np.array_equal(market[1].pctr, market[2].pctr)
    assert not np.array_equal(market[1].pctr, simulated_market(2, 480, seed=1, dynamics=dynamics)[1].pctr)


@pytest.mark.parametrize("dynamics", ["drift", "cycle"])
def test_smooth_dynamics_keep_advertisers_traffic_and_level_distribution_of_blocks(log_levels, dynamics):
    day, blocks_day = simulated_market(1, 480, dynamics=dynamics)[1], simulated_market(1, 480)[1]
    assert day.advertisers == blocks_day.advertisers
    assert np.array_equal(day.step_starts, blocks_day.step_starts)
    assert log_levels[dynamics].mean() == pytest.approx(log_levels["blocks"].mean(), abs=0.1)
    assert log_levels[dynamics].std() == pytest.approx(log_levels["blocks"].std(), rel=0.1)


@pytest.mark.parametrize(("dynamics", "jump_count"), [("blocks", 47), ("drift", 0), ("cycle", 0)])
def test_levels_across_steps_and_midnights_jump_only_under_blocks(log_levels, dynamics, jump_count):
    mean_changes = np.abs(np.diff(log_levels[dynamics])).mean(axis=0)
    assert np.count_nonzero(mean_changes > 0.25) == jump_count


def test_levels_on_consecutive_days_correlate_only_under_cycle(log_levels):
    correlations = [compute_autocorrelation(log_levels[dynamics], lag=48) for dynamics in DYNAMICS]
    assert correlations == pytest.approx([0, 0, 0.8], abs=0.15)
    assert compute_autocorrelation(log_levels["cycle"], lag=24) < -0.6
    peak_steps = log_levels["cycle"].reshape(48, -1, 48).mean(axis=1).argmax(axis=1)
    assert len(set(peak_steps)) > 12


def test_simulated_market_with_unknown_dynamics_raises():
    with pytest.raises(InputError, match="blocks, drift, cycle, not 'walk'"):
        simulated_market(dynamics="walk")


@pytest.mark.parametrize("size", [{"days": 0}, {"days": 1.5}, {"auctions": 47}, {"auctions": 10**10}])
def test_simulated_market_with_invalid_size_raises(size):
    with pytest.raises(InputError, match="must be a whole number"):
        simulated_market(**size)
