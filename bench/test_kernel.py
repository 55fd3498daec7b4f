"""The kernel on one thread, against reading its columns, a scalar loop and NumPy."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numba
import numpy as np
import pytest

from bench.conftest import HEADLINE
from bench.timing import Baseline
from rtbcore import PROTOCOLS, Formula, Rules, Totals, run_episode
from rtbcore.auction.formulas import invert_formula
from rtbcore.auction.totals import ZERO_TOTALS, add_totals

C = 50.0  # the ORTB formulas' c, in ticks: near a typical market price


@numba.njit
def read_columns(pctr_bits, price, click):
    """Read every byte and do nothing else, to measure memory bandwidth."""
    total = np.uint32(0)
    for i in range(len(price)):
        total = np.uint32(total + pctr_bits[i] + price[i] + click[i])
    return total


@numba.njit
def run_scalar_loop(pctr, price, click, ortb1, lam, budget):
    """Run the scalar loop of `scalar_loop.c`, for machines with no C compiler."""
    budget_left = budget
    wins = clicks = 0
    value = 0.0
    for i in range(len(price)):
        bid = np.sqrt(C / lam * pctr[i] + C * C) - C if ortb1 else pctr[i] / lam
        if bid >= price[i] and price[i] <= budget_left:
            budget_left -= price[i]
            wins += 1
            clicks += click[i]
            value += pctr[i]
    return wins, clicks, budget - budget_left, value


def run_numba_loop(log, name, lam, budget):
    return run_scalar_loop(log.pctr, log.price, log.click, name == "ortb1", lam, budget)


@pytest.fixture(scope="module")
def scalar_loop(tmp_path_factory):
    """Return the scalar loop's label and function: in C if a compiler is available."""
    if not shutil.which("cc"):
        return "an @njit loop", run_numba_loop
    library_path = tmp_path_factory.mktemp("c") / "listing.so"
    flags = ["-O3", "-march=native", "-fno-math-errno", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, Path(__file__).with_name("listing.c"), "-o", library_path, "-lm"], check=True)
    library = ctypes.CDLL(str(library_path))

    def run(log, name, lam, budget):
        out = np.zeros(len(Totals._fields))
        columns = log.pctr, log.price.astype(np.uint16, copy=False), log.click
        numbers = ctypes.c_int64(len(log)), ctypes.c_double(lam), ctypes.c_double(C), ctypes.c_int64(budget)
        getattr(library, name)(*(column.ctypes for column in columns), *numbers, out.ctypes)
        return out

    return "a C loop at -O3", run


def replay_with_numpy(log, name, lam, budget):
    """Replay with a mask for each of 100 episodes, dropping an episode's wins after the budget is exhausted."""
    totals = ZERO_TOTALS
    episodes = [np.array_split(column, 100) for column in (log.pctr, log.price, log.click)]
    for pctr, price, click in zip(*episodes, strict=True):
        budget_left = budget - totals.cost
        bid = np.sqrt(C / lam * pctr + C * C) - C if name == "ortb1" else pctr / lam
        won = np.flatnonzero(np.minimum(bid, budget_left) >= price)
        if price[won].sum() > budget_left:
            won = won[price[won].cumsum() <= budget_left]
        episode = Totals(len(won), int(click[won].sum()), int(price[won].sum()), float(pctr[won].sum()))
        totals = add_totals(totals, episode)
    return totals


def find_lambda(log, share, name):
    """Return the λ that wins about the fraction `share` of `log`, estimated from every 50th auction."""
    price = np.maximum(log.price[::50], 1e-9)
    cubic = invert_formula(Formula.named(name, C))
    min_valuation = price * (cubic.linear + price * (cubic.square + price * cubic.cube))
    return float(np.quantile(log.pctr[::50] / min_valuation, 1 - share))


def make_read_baseline(log, at_most, goal):
    pctr_bits = log.pctr.view(np.uint32)
    return Baseline(
        "reading the columns", lambda: read_columns(pctr_bits, log.price, log.click), at_most=at_most, goal=goal
    )


@pytest.mark.parametrize("name", ["linear", "ortb1"])
@pytest.mark.parametrize(
    ("case", "win_rate", "budget_exhausted", "checked"),
    [
        pytest.param("5% won", 0.05, False, False, marks=pytest.mark.long),
        ("25% won", 0.25, False, False),
        pytest.param("budget exhausted early, checked=True", 0.25, True, True, marks=pytest.mark.long),
        ("budget exhausted early", 0.25, True, False),
    ],
)
def test_kernel_meets_guarantees(
    request, benchmark, compare_speed, all_rows, scalar_loop, name, case, win_rate, budget_exhausted, checked
):
    log = all_rows
    formula = Formula.named(name, C)
    loop_name, loop = scalar_loop
    lam = find_lambda(log, win_rate, name)
    budget = log.cost
    if budget_exhausted:
        start = log[: len(log) // 11]
        budget = run_episode(start.pctr, start.price, start.click, lam, budget, formula).cost
    baselines = [
        make_read_baseline(log, at_most=2, goal=1.5),
        Baseline(loop_name, lambda: loop(log, name, lam, budget), goal=3),
    ]
    # Validating every pCTR takes as long as reading it, and with no budget left NumPy needs under six times that.
    if checked or not budget_exhausted:
        baselines.append(Baseline("NumPy masks", lambda: replay_with_numpy(log, name, lam, budget), goal=6))

    ours, _, loop_totals, *numpy_results = compare_speed(
        f"{name}, {case}",
        lambda: run_episode(log.pctr, log.price, log.click, lam, budget, formula, checked=checked),
        *baselines,
    )
    if (name, case) == ("linear", "25% won"):
        rate = len(log) / benchmark.extra_info["seconds"]
        request.config.stash[HEADLINE] = f"The kernel replays {rate / 1e6:,.0f} million auctions a second on one core."
    totals = ours.impressions, ours.clicks, ours.cost, ours.value
    assert loop_totals == pytest.approx(totals, rel=1e-5)
    for numpy_result in numpy_results:
        assert numpy_result == pytest.approx(totals, rel=1e-2)


FIRST_PRICE = Rules(first_price=True)


@pytest.mark.parametrize(
    ("case", "name", "rules", "win_rate", "at_most", "goal"),
    [
        ("the rules of paper", "linear", PROTOCOLS["paper"].rules, 0.15, 2, 1.5),
        ("the rules of rlb", "linear", PROTOCOLS["rlb"].rules, 0.15, 2, 1.5),
        ("the rules of zhang", "linear", PROTOCOLS["zhang"].rules, 0.15, 2, 1.5),
        ("15% won", "ortb2", Rules(), 0.15, 2, 1.5),
        ("first price, 15% won", "linear", FIRST_PRICE, 0.15, 2.5, 2),
        ("first price, 5% won", "ortb1", FIRST_PRICE, 0.05, 3.2, 2),
        ("first price, 25% won", "ortb1", FIRST_PRICE, 0.25, 3.2, 2),
        ("first price, 15% won", "ortb2", FIRST_PRICE, 0.15, 7, 4),
    ],
)
def test_kernel_with_other_rules_meets_guarantees(compare_speed, all_rows, case, name, rules, win_rate, at_most, goal):
    log = all_rows
    formula = Formula.named(name, C)
    lam = find_lambda(log, win_rate, name)
    ours, _ = compare_speed(
        f"{name}, {case}",
        lambda: run_episode(log.pctr, log.price, log.click, lam, np.inf, formula, rules),
        make_read_baseline(log, at_most, goal),
        rounds=10,
    )
    assert ours.impressions / len(log) == pytest.approx(win_rate, rel=0.3)
