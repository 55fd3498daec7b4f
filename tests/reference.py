"""Slow reference implementations of the compiled routines, written from the definitions, and test data generators."""

import math
from dataclasses import replace
from datetime import datetime, timedelta
from fractions import Fraction

import numpy as np
from hypothesis import strategies as st

from rtbcore import LINEAR, ORTB1, Campaign, Formula, Log, Rules, make_protocol


def compute_bid(row_pctr, lam, formula):
    valuation, c = float(row_pctr) / lam, formula.c
    if formula.kind == LINEAR:
        return valuation
    if formula.kind == ORTB1:
        return c * valuation / (math.sqrt(c * valuation + c * c) + c)
    return 2 * c * math.sinh(math.asinh(valuation / c) / 3)


def settle_auction(bid_amount, price, budget_left, rules):
    """Return the payment in ticks, or None for a loss. Python compares a float with an integer exactly."""
    bid_amount = min(bid_amount, rules.cap)
    if rules.truncate or rules.first_price:
        bid_amount = math.floor(bid_amount)
    if bid_amount > budget_left:
        if not rules.cut:
            return None
        bid_amount = budget_left
    return (
        (bid_amount if rules.first_price else price)
        if bid_amount > price or (bid_amount == price and rules.ties_win)
        else None
    )


def simulate_episode(pctr, price, click, lam, budget, formula=Formula(), rules=Rules()):
    impressions = clicks = cost = value = 0
    for row_pctr, market_price, clicked in zip(pctr.tolist(), price.tolist(), click.tolist(), strict=True):
        paid = settle_auction(compute_bid(row_pctr, lam, formula), market_price, budget - cost, rules)
        if paid is not None:
            impressions, clicks, cost, value = impressions + 1, clicks + clicked, cost + paid, value + row_pctr
    return impressions, clicks, cost, value


def compute_optimum(log, budget):
    rows = [(Fraction(t), p) for t, p in zip(log.pctr.tolist(), log.price.tolist(), strict=True) if t > 0]
    value = 0
    for row_pctr, price in sorted(rows, key=lambda row: row[1] / row[0]):
        fraction = min(Fraction(budget, price), 1) if price else 1
        value, budget = value + fraction * row_pctr, budget - fraction * price
    return float(value)


def make_random_log(rng, rows, level=1.0):
    """Generate `rows` auctions with prices like iPinYou's times `level`, and calibrated pCTRs around 1%."""
    pctr = np.minimum(rng.lognormal(-5, 1, rows), 1)
    price = np.minimum(rng.lognormal(4, 0.8, rows) * level, 300).astype(int)
    return Log.of(pctr, price, rng.random(rows) < pctr)


def make_random_campaign(seed=0, rows=20_000, price_factor=1.0):
    rng = np.random.default_rng(seed)
    return Campaign("random", make_random_log(rng, rows), make_random_log(rng, rows, price_factor), "simulated")


SEEDS = st.integers(0, 2**32 - 1)  # for bulk arrays, which are too slow to draw element by element


@st.composite
def edge_cases(draw):
    """Draw the arguments of `simulate_episode`, rich in zeros, ties, wide prices and exhausted budgets."""
    return _build_edge_case(np.random.default_rng(draw(SEEDS)), lambda *options: draw(st.sampled_from(options)))


def make_edge_case(seed):
    """Return one of `edge_cases`, determined by `seed`."""
    rng = np.random.default_rng(seed)
    return _build_edge_case(rng, lambda *options: options[rng.integers(len(options))])


def _build_edge_case(rng, choose):
    rows = choose(0, 1, 7, 100, 1000, 257, 8193, 20_000)
    max_price = choose(1, 5, 300, 300, 65_535, 2**31 - 1, 2**45, 2**58 // max(rows, 1))
    price = rng.integers(choose(0, 1), max_price + 1, rows) * (rng.random(rows) > choose(0, 0, 0.001, 0.3))
    formula = Formula(choose(0, 1, 2), float(max_price) * choose(0.01, 0.25, 1000))
    lam = 2.0 ** -rng.integers(2, 8) / max_price * choose(1, 1, rng.uniform(0.5, 2))
    x, c = price.astype(float), formula.c
    tied_pctr = lam * [x, 2 * x + x * x / c, 1.5 * x + x**3 / (2 * c * c)][formula.kind]
    random_pctr = choose(rng.lognormal(-5, 2, rows), np.full(rows, rng.uniform(0, 0.1)), rng.integers(0, 3, rows) / 64)
    pctr = np.minimum(np.where(rng.random(rows) < choose(0, 0, 0.001, 0.5), tied_pctr, random_pctr), 1)
    cap = choose(Rules().cap, Rules().cap, max_price // 2)
    rules = Rules(
        choose(True, False), choose(True, True, False), choose(False, False, True), cap, choose(False, False, True)
    )
    budget = int(int(price.sum()) * choose(0, 0.001, 0.02, 0.3, 2)) + choose(0, 0, 3)
    return pctr, price, rng.random(rows) < 0.2, float(lam), budget, formula, rules


def compute_rlb_table(probabilities, ctr, horizon, width):
    table = [[0.0] * (width + 1)]
    for _ in range(1, horizon):
        previous_row, row = table[-1], []
        for b, value_if_lost in enumerate(previous_row):
            total = 0.0
            for price in range(min(b + 1, len(probabilities))):
                gain = ctr + previous_row[b - price] - value_if_lost
                if gain <= 0:
                    break
                total += probabilities[price] * gain
            row.append(value_if_lost + total)
        table.append(row)
    return table


def make_timed_campaign(seed=0, rows=6000, days=4):
    """Generate a campaign with floors, daily seasonality, a 36-hour gap in the test log and Berlin's DST change."""
    rng, splits = np.random.default_rng(seed), []
    for start_time in ("2024-03-23T07:00", "2024-03-28T11:00"):
        hours = rng.integers(days, size=rows) * 24 + rng.beta(3, 2, rows) * 24
        hours += 36 * (hours > 48) * bool(splits)
        time = np.datetime64(start_time, "ms").astype(int) + np.sort(hours * 3_600_000).astype(int)
        floor, segment = rng.choice(np.uint16([0, 0, 20, 80]), rows), rng.integers(1, 5, rows, np.uint32)
        extras = {"lookalike": rng.random(rows, np.float32), "features": {"segment": segment}}
        splits.append(replace(make_random_log(rng, rows), time=time, floor=floor, **extras))
    return Campaign("timed", *splits, "simulated")


def make_random_protocol(seed):
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    name = choose("whole", "paper", "rlb", "zhang", "daily", "daily", "daily")
    days = (
        {"timezone": choose("UTC", "Europe/Berlin", "+05:45"), "carry_over": choose(False, True)}
        if name == "daily"
        else {}
    )
    market = {"auction": choose("first", "second"), "floors": choose(False, True), "delay": choose(0, 0, 1, 3)}
    return make_protocol(name, max_cpc=choose(None, None, 0.6, 1.2), **market, **days)


def assign_flights(log, protocol):
    """Return each row's flight index."""
    if not protocol.daily:
        return [row // (protocol.flight_auctions or len(log)) for row in range(len(log))]
    dates = [datetime.fromtimestamp(time // 1000, protocol.zone).date() for time in log.time.tolist()]
    return [(date - dates[0]).days for date in dates]


def compute_budget_fractions(log, protocol):
    """Return the fraction of a whole flight's budget that each flight receives."""
    fractions = [Fraction(1)] * (assign_flights(log, protocol)[-1] + 1)
    if protocol.daily:
        first, last = (get_episode_of_day(time, protocol) for time in log.time[[0, -1]].tolist())
        fractions[0] -= Fraction(first, 96)
        fractions[-1] -= Fraction(95 - last, 96)
    return fractions


def get_episode_of_day(time, protocol):
    midnight = datetime.fromtimestamp(time // 1000, protocol.zone).replace(hour=0, minute=0, second=0)
    start, end = (1000 * int(day.timestamp()) for day in (midnight, midnight + timedelta(1)))
    return 96 * (time - start) // (end - start)


def compute_flight_budgets(log, protocol, budget):
    return [math.floor(budget * fraction) for fraction in compute_budget_fractions(log, protocol)]


def compute_effective_prices(log, protocol):
    return [max(p, f * protocol.floors) for p, f in zip(log.price.tolist(), log.floor.tolist(), strict=True)]


def replay_bids(log, protocol, budget, bids):
    """Return the payment in ticks, or None, for each auction of `log` given `bids`."""
    payments, budget_left, flight = [], 0, -1
    flight_budgets = compute_flight_budgets(log, protocol, budget)
    for bid_amount, price, row_flight in zip(
        bids, compute_effective_prices(log, protocol), assign_flights(log, protocol), strict=True
    ):
        while flight < row_flight:
            budget_left, flight = flight_budgets[flight + 1] + (budget_left if protocol.carry_over else 0), flight + 1
        payments.append(settle_auction(bid_amount, price, budget_left, protocol.rules))
        budget_left -= payments[-1] or 0
    return payments


def solve_optimum_lp(protocol, log, budget):
    """Return the optimum value, from a linear programme over the fraction of each auction that is bought."""
    from scipy.optimize import linprog

    price = np.array(compute_effective_prices(log, protocol), float) + (
        protocol.rules.first_price and not protocol.rules.ties_win
    )
    row_flights, pctr = np.array(assign_flights(log, protocol)), log.pctr.astype(float)
    constraints, limits = [], []
    flight_budgets = compute_flight_budgets(log, protocol, budget)
    for flight in range(row_flights[-1] + 1):
        constraints.append(price * (row_flights <= flight if protocol.carry_over else row_flights == flight))
        limits.append(sum(flight_budgets[: flight + 1]) if protocol.carry_over else flight_budgets[flight])
    if protocol.max_cpc:
        constraints, limits = [*constraints, price - 1000 * protocol.max_cpc * pctr], [*limits, 0]
    return -linprog(-1000 * pctr, np.array(constraints), limits, bounds=(0, 1)).fun / 1000
