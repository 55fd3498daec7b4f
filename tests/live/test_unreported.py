"""Late, repeated and misrouted win notices: the booked spend, and the pacing that allows for unreported spend."""

import random

import pytest

from bidders import Lin, Pid, Planner
from rtbcore import Live
from rtbcore.live import pending_bids
from rtbcore.utils.time_zones import DAY, HOUR
from tests import reference
from tests.live.exchange import START, add_times, run_day

CAMPAIGN = reference.make_random_campaign(rows=20_000)
BUDGET = CAMPAIGN.test.cost // 10
DELAYS = {
    "all 400 s": lambda rng, time: 400,
    "30% ten minutes": lambda rng, time: 600 * (rng.random() < 0.3),
    "all three hours": lambda rng, time: 3 * 3600,
    "exponential": lambda rng, time: rng.expovariate(1 / 3600),
    "outage at noon": lambda rng, time: max(14 * HOUR - time, 0) / 1000 * (time > 12 * HOUR),
    "one hour from noon": lambda rng, time: 3600 * (time > 12 * HOUR),
}


def make_live(agent=None, budget=BUDGET, **options):
    return Live(agent or Planner(), add_times(CAMPAIGN.train), budget, end=START + DAY, **options)


@pytest.fixture(scope="module")
def prompt_value():
    return run_day([make_live()], CAMPAIGN.test).value


@pytest.mark.parametrize("seed", range(24))
def test_booked_equals_billed_for_any_delay_fee_repeat_and_order(seed):
    choose = random.Random(seed).choice
    agent = choose([Planner(), Lin(b0=500), Pid(kp=0.1, ki=0.2)])
    options = {
        "protocol": choose(["whole", "daily", "rlb"]),
        "timeout": choose([0, 60]),
        "remember_losses": choose([0, 300]),
    }
    lives = [make_live(agent, 5000, **options) for _ in range(choose([1, 1, 3]))]
    mean_delay = choose([1, 600, 10**4, 10**6])
    bill = run_day(
        lives,
        CAMPAIGN.test[:2000],
        lambda rng, time: rng.expovariate(1 / mean_delay),
        lambda rng, row: rng.randrange(-9 * DAY, 9 * DAY) * (rng.random() < 0.01 * (seed % 2)),
        fee_rate=choose([0, 0.1, 2]),
        repeat_rate=choose([0, 0.5]),
        loss_rate=choose([0, 0.5, 1]),
        seed=seed,
    )
    assert sum(live.totals.cost for live in lives) == bill.cost > 0
    assert sum(live.totals.impressions for live in lives) == bill.impressions


@pytest.mark.parametrize("delay", DELAYS.values(), ids=DELAYS)
@pytest.mark.parametrize("loss_rate", [0, 1])
def test_late_notices_cause_no_overspend_and_little_loss(delay, loss_rate, prompt_value):
    bill = run_day([make_live()], CAMPAIGN.test, delay, loss_rate=loss_rate)
    assert bill.cost <= 1.02 * BUDGET and bill.value >= 0.95 * prompt_value


def test_fixed_bidder_stops_before_its_late_notices_arrive():
    bill = run_day([make_live(Lin(b0=60))], CAMPAIGN.test, DELAYS["30% ten minutes"], fee_rate=0.1)
    assert bill.cost == pytest.approx(BUDGET, rel=0.02)


def test_spend_stops_near_the_budget_if_no_notice_ever_arrives():
    assert run_day([make_live()], CAMPAIGN.test, lambda rng, time: 10**7).cost == pytest.approx(BUDGET, rel=0.05)


@pytest.mark.parametrize("sample_size", [pending_bids.SAMPLE_SIZE, 256])
def test_expected_cost_tracks_billed_cost(sample_size, monkeypatch):
    monkeypatch.setattr(pending_bids, "SAMPLE_SIZE", sample_size)  # With 256, no late bid is in the first level.
    live = make_live()
    rows = iter(range(len(CAMPAIGN.test)))
    errors = []

    def compare(billed):
        if next(rows) % 5000 == 4999:
            status = live.get_status()
            errors.append((status["expected_cost"] - billed) / (billed - status["cost"]))

    run_day([live], CAMPAIGN.test, lambda rng, time: 3600, on_request=compare)
    assert errors == pytest.approx([0] * 4, abs=0.25)
    assert all(len(sample) < 2 * sample_size + 1024 for sample in live._session.bids.samples)


@pytest.mark.parametrize("seed", range(3))
def test_four_processes_with_misrouted_notices_stay_within_the_budget(seed):
    lives = [make_live(budget=BUDGET // 4) for _ in range(4)]
    assert 0.9 * BUDGET < run_day(lives, CAMPAIGN.test, seed=seed).cost <= 1.05 * BUDGET
