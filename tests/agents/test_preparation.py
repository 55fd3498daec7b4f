"""`prepare_run`: what it resolves, and that it does so once."""

from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from bidders import Lin, Pid
from rtbcore import Budget, Campaign, InputError, Log, as_bid_log, make_protocol, replay
from rtbcore.agents import preparation
from rtbcore.agents.preparation import prepare_run
from rtbcore.model.log import MAX_TICKS
from rtbcore.utils.time_zones import DAY, HOUR

ROW_COUNT = 36  # one for each hour of a day and a half


def make_log(first_day=0, **facts):
    hours = np.arange(ROW_COUNT)
    log = Log.of(np.full(ROW_COUNT, 0.25), hours + 1, hours % 4 == 0, time=(20_000 + first_day) * DAY + hours * HOUR)
    return replace(log, floor=np.full(ROW_COUNT, 10, np.uint16), facts=replace(log.facts, **facts))


def make_campaign(transform=lambda log: log, **facts):
    return Campaign("small", transform(make_log(**facts)), transform(make_log(first_day=2, **facts)))


def test_prepare_run_daily_resolves_time_zone_floors_flights_and_budgets():
    campaign = make_campaign(times_are_utc=False)
    protocol = make_protocol("daily", timezone="+08:00", episodes=24, floors=True)
    run = prepare_run(campaign, protocol, Budget.share("1/2"))
    assert (run.test.time == campaign.test.time - 8 * HOUR).all()
    assert run.test.price.tolist() == run.task.log.price.tolist() == [10] * 9 + list(range(10, 37))
    assert run.schedule.edges[:, [0, -1]].tolist() == [[0, 24], [24, 36]]
    assert run.schedule.covered == [range(24), range(12)]
    assert run.schedule.clock[0, 0] == run.test.time[0]
    assert run.schedule.get_flight_budgets(run.task.budget) == [222, 111]  # half of 666 ticks in 1.5 days
    assert (run.task.auctions, run.has_censored_prices, run.has_censored_clicks) == (24, False, False)
    with pytest.raises(FrozenInstanceError):
        run.task = None


def test_prepare_run_bid_log_imputes_prices_and_defaults_to_logged_spend():
    campaign = make_campaign(lambda log: as_bid_log(log, np.full(ROW_COUNT, 20), "first"))
    run = prepare_run(campaign, None, Budget.of(None))
    assert run.task.rules.first_price and run.has_censored_prices and run.has_censored_clicks
    assert run.task.budget == 20 * 20
    assert ((run.test.price <= 20) == campaign.test.won).all()


def test_prepare_run_value_column_replaces_pctr_in_value_unit():
    run = prepare_run(make_campaign(lambda log: replace(log, value=np.full(ROW_COUNT, 3.0))), None)
    assert (run.test.pctr * run.task.value_unit == 3).all() and (run.task.log.pctr == run.test.pctr).all()
    assert (run.original.test.pctr == 0.25).all()


def test_prepare_run_negative_sampling_recalibrates_pctr_to_kept_rows():
    assert prepare_run(make_campaign(non_clicks_kept=0.5), None).test.pctr == pytest.approx(0.4)


@pytest.mark.parametrize(("agent", "expected"), [(None, MAX_TICKS), (Lin(), MAX_TICKS), (Pid(), 2 * ROW_COUNT)])
def test_prepare_run_training_log_alone_sets_ceiling_by_agent(agent, expected):
    task = prepare_run(make_log(), "whole", 500, agent, auction_count=1000, seed=3).task
    assert (task.ceiling, task.budget, task.auctions, task.seed) == (expected, 500, 1000, 3)


def test_prepare_run_unusable_test_log_raises_only_when_it_is_read():
    run = prepare_run(Campaign("no test rows", make_log(), make_log()[:0]), "daily")
    assert run.task.auctions == 24
    with pytest.raises(InputError, match="daily"):
        _ = run.schedule


def test_replay_daily_prepares_each_split_once(monkeypatch):
    prepared_logs = []
    monkeypatch.setattr(preparation, "_prepare_log", lambda log, protocol: prepared_logs.append(log) or log)
    campaign = make_campaign()
    replay(campaign, Pid(), "1/2", "daily", trace=True)
    assert prepared_logs == [campaign.train, campaign.test]
