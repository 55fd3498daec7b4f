from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from bidders import Cmdp, Const, Lin, Logged, Pid, Planner
from learners import Dqn
from rtbcore import (
    BatchAgent,
    Campaign,
    Formula,
    InputError,
    Live,
    Log,
    Rules,
    as_bid_log,
    make_protocol,
    replay,
    sweep,
)
from rtbcore.agents.preparation import prepare_run
from rtbcore.auction.kernel import run_kernel_on_log
from rtbcore.auction.rules import LOST
from rtbcore.hindsight.lambda_index import build_index, run_indexed_episode
from rtbcore.hindsight.optimum import compute_hindsight_optimum
from rtbcore.model.requests import Requests
from rtbcore.pacing.cost_table import COST, GRID_STEP, build_cost_table
from rtbcore.prices.learning import PriceLearner
from rtbcore.prices.model import PriceModel
from tests import reference
from tests.prices.markets import make_noisy_bids, make_slot_campaign

FULL = make_slot_campaign(rows=6000)
FIRST_PRICE = np.random.default_rng(0).random(6000) < 0.4
MIXED = Campaign("mixed", *(as_bid_log(log, make_noisy_bids(log), FIRST_PRICE) for log in (FULL.train, FULL.test)))


def settle_by_reference(log, bids, budget, rules):
    """Return each row's payment in ticks, or LOST, under its own auction type."""
    payments = []
    for bid, price, first_price in zip(bids, log.price.tolist(), log.first_price.tolist(), strict=True):
        paid = reference.settle_auction(bid, price, budget, rules._replace(first_price=bool(first_price)))
        payments.append(LOST if paid is None else paid)
        budget -= paid or 0
    return np.array(payments, np.int64)


def compute_formula_bids(log, lam, formula=Formula()):
    return [reference.compute_bid(pctr, lam, formula) for pctr in log.pctr.tolist()]


@settings(max_examples=15)
@given(reference.edge_cases(), reference.SEEDS)
def test_kernel_and_index_on_mixed_log_match_reference(case, seed):
    pctr, price, click, lam, budget, formula, rules = case
    first_price = np.random.default_rng(seed).integers(2, size=len(price), dtype=np.uint8)
    log = Log(pctr.astype(np.float32), price, click.view(np.uint8), first_price=first_price)
    paid = settle_by_reference(log, compute_formula_bids(log, lam, formula), budget, rules)
    expected = (paid != LOST).sum(), click[paid != LOST].sum(), paid.clip(0).sum()
    rules = rules._replace(first_price=True)
    assert run_kernel_on_log(log, slice(None), lam, budget, formula, rules)[:3] == expected
    assert run_indexed_episode(build_index(log, [0, len(log)], formula, rules), 0, lam, budget)[:3] == expected


@pytest.mark.parametrize(
    ("agent", "protocol"),
    [
        (Planner(), "whole"),
        (Planner(), "paper"),
        (Planner(shade=False), "whole"),
        (Pid(kp=0, ki=0.1), "whole"),
        (Const(), "whole"),
        pytest.param(Cmdp(), "whole", marks=pytest.mark.slow),
        pytest.param(Dqn(updates=20), "whole", marks=pytest.mark.slow),
    ],
)
def test_replay_on_mixed_log_settles_each_row_by_its_type(agent, protocol):
    result = replay(MIXED, agent, "1/2", protocol, trace=True)
    trace = result.trace
    paid = settle_by_reference(trace.log, trace.bids.tolist(), result.flight_budget, trace.rules)
    assert (trace.paid == paid).all()
    assert (result["auction"], result["cost"], result["impressions"]) == (
        "mixed",
        paid.clip(0).sum(),
        (paid >= 0).sum(),
    )
    assert result["cost"] > 0.8 * result["budget"] and result["value"] <= result["optimum"]
    wins = trace.to_frame().query("won == 1")
    assert (wins.cost == wins.bid.where(wins.auction == "first", wins.price)).all()


def test_planner_on_mixed_log_shades_only_first_price_rows():
    result = replay(MIXED, Planner(), trace=True)
    valuation = MIXED.test.pctr.astype(float) / result.episodes["lam"].repeat(60)
    assert result.trace.bids[~FIRST_PRICE] == pytest.approx(valuation[~FIRST_PRICE])
    assert (result.trace.bids[FIRST_PRICE] < valuation[FIRST_PRICE]).all()
    assert result["value"] > replay(MIXED, Planner(shade=False))["value"]


def test_replay_on_mixed_log_approximates_and_bounds_ground_truth():
    estimate = replay(MIXED, Planner())
    uncensored = [
        replace(log, price=full.price, price_known=np.ones(len(log), np.uint8))
        for log, full in ((MIXED.train, FULL.train), (MIXED.test, FULL.test))
    ]
    truth = replay(Campaign("truth", *uncensored), Planner(), money=estimate["budget"] / 1000)["value"]
    assert estimate["value"] == pytest.approx(truth, rel=0.05)
    assert estimate["value_range"][0] <= truth <= estimate["value_range"][1]


def test_logged_agent_on_mixed_log_reproduces_cost():
    test = MIXED.test
    result = replay(MIXED, Logged())
    expected_cost = np.where(FIRST_PRICE, test.bid, FULL.test.price)[test.won == 1].sum()
    assert (result["cost"], result["unconfirmed"]) == (expected_cost, 0)


@pytest.mark.parametrize("auction", ["first", "second"])
def test_chosen_auction_type_overrides_mixed_log(auction):
    result = replay(MIXED, Planner(), protocol=make_protocol(auction=auction), trace=True)
    wins = result.trace.to_frame().query("won == 1")
    assert result["auction"] == auction and (wins.cost == wins["bid" if auction == "first" else "price"]).all()


def test_batch_agent_on_mixed_log_sees_auction_types():
    class SecondPriceOnly(BatchAgent):
        def bids(self, requests, state):
            return 50.0 * (requests.first_price == 0)

    assert (replay(MIXED, SecondPriceOnly(), trace=True).trace.bids == 50 * ~FIRST_PRICE).all()


def test_sweep_on_mixed_log_matches_reference():
    test = prepare_run(MIXED, None).test
    for row in sweep(MIXED, [1e-4, 4e-4], ["1/2"]).itertuples():
        paid = settle_by_reference(test, compute_formula_bids(test, row.lam), row.budget, Rules())
        assert (row.auction, row.cost, row.impressions) == ("mixed", paid.clip(0).sum(), (paid != LOST).sum())


def test_optimum_when_ties_lose_adds_one_tick_to_first_price_rows():
    run = prepare_run(MIXED, "paper")
    expected = reference.compute_optimum(replace(run.test, price=run.test.price + FIRST_PRICE), 20_000)
    assert compute_hindsight_optimum(run.task.protocol, run.test, 20_000).value == pytest.approx(expected)


@pytest.mark.parametrize("is_shaded", [False, True])
def test_spend_curve_and_cost_table_on_mixed_log_match_reference(is_shaded):
    task = prepare_run(MIXED, None).task
    log = task.log
    bids = task.shading() if is_shaded else Formula()
    curve = task.curve(bids)
    table = build_cost_table(log, bids, task.rules, curve)
    lam = np.exp(table.max_log_lam - GRID_STEP * table.reference_position)
    amounts = (
        bids.shade_bids(Requests.of(log), log.pctr / lam).tolist() if is_shaded else compute_formula_bids(log, lam)
    )
    rate = settle_by_reference(log, amounts, 2**60, task.rules).clip(0).mean()
    assert np.interp(-np.log(lam), -np.log(curve.lam), curve.cost) == pytest.approx(rate, rel=0.02)
    assert table.training_curves[COST, table.reference_position] == pytest.approx(rate, rel=0.04)


def test_price_learner_on_second_price_wins_learns_exact_price():
    learner = PriceLearner(PriceModel.fit(FULL.train[:100], pooled=True), Rules(first_price=True))
    requests = Requests(FULL.test.pctr, first_price=np.zeros(6000, np.uint8))
    price = int(FULL.train.price[0])
    learner.observe(requests, np.full(6000, 400.0), np.ones(6000, bool), paid=np.full(6000, price))
    assert learner.refit_if_due()
    assert np.ptp(learner.model.win_chance(requests[:2], [price - 3, price + 3])) > 0.9


def test_mixed_auction_without_row_types_raises():
    with pytest.raises(InputError, match="Live supports one auction type"):
        Live(Planner(), MIXED.train, budget=1000, auctions=1000)
    with pytest.raises(InputError, match="no auction type for each row"):
        replay(FULL, Lin(), protocol=make_protocol(auction="mixed"))
