"""The predicted cost and value of requests at each λ, at the training log's prices.

A curve has one entry for each point of a logarithmic grid of decreasing λ. A position is a fractional index into it.
"""

import math
from typing import NamedTuple

import numpy as np

from rtbcore.auction.formulas import Formula, write_bids
from rtbcore.auction.rules import Rules, get_min_winning_bid, split_by_auction_type
from rtbcore.hindsight.spend_curve import SpendCurve
from rtbcore.model.log import Log
from rtbcore.model.requests import Requests
from rtbcore.prices.pctr_level import PctrLevel
from rtbcore.prices.shading import Shading
from rtbcore.stats.row_sampling import sample_column
from rtbcore.utils.jit import jit, jit_inner

# The metrics of a curve, all in ticks or their square. A request's valuation is pCTR / λ.
METRICS = COST, SQUARED_COST, VALUATION_WON = range(3)

GRID_STEP = math.log(2) / 4  # in log λ and in log valuation: about 19%
POINT_COUNT = 128  # The grid spans a factor of 10⁹.
MIN_SPEND_SHARE = 1 / 2000  # The grid starts at the λ that spends this share of the log's cost,
HEADROOM = 32  # times this factor, for pCTRs at a higher level.
REFERENCE_SHARE = 0.2  # Traffic is compared at the λ that spends this share, where a few top requests hardly count.
REFERENCE_ROWS = 500  # enough that chunks differ by their kind of traffic more than by sampling error

MIN_PRICE_FACTOR = 2  # The valuations start this factor below the minimum price,
MAX_PRICE_FACTOR = 1000  # and end this factor above the maximum, which a concave formula needs to reach it.
MAX_CLASS_COUNT = 8  # Prices depend on the pCTR, so each quantile class of the pCTRs has its own row,
MIN_CLASS_ROWS = 500  # provided that it has this many requests.
MAX_TRAINING_ROWS = 100_000  # A longer training log is sampled,
MAX_CHUNK_ROWS = 4000  # and so is a longer episode.


class CostTable(NamedTuple):
    """The mean metrics of one request, by its pCTR class and its log valuation."""

    max_log_lam: float  # at position 0
    min_log_valuation: float
    class_edges: np.ndarray  # log pCTRs minus their mean, so that a new click model leaves each request in its class
    means: np.ndarray  # [metric, class, step of log valuation], padded by POINT_COUNT steps at each end
    training_curves: np.ndarray  # [metric, point], of a mean training request
    reference_position: int = 0  # where REFERENCE_SHARE of the mean price is spent
    reference_variance: float = 0.0  # of the cost there between chunks of REFERENCE_ROWS, over its squared mean


def build_cost_table(log: Log, bids: Formula | Shading, rules: Rules, curve: SpendCurve) -> CostTable:
    """Tabulate the training `log`, whose spend curve under `bids` and `rules` is `curve`."""
    log = log.sample(MAX_TRAINING_ROWS, with_features=True)
    log_pctr = np.log(np.maximum(log.pctr, np.finfo(np.float32).tiny), dtype=np.float64)
    class_count = int(np.clip(len(log) // MIN_CLASS_ROWS, 1, MAX_CLASS_COUNT))
    class_edges = np.unique(np.quantile(log_pctr, np.arange(1, class_count) / class_count, method="lower"))
    class_edges = class_edges[class_edges < log_pctr.max()]  # so that no class is empty
    row_classes = np.searchsorted(class_edges, log_pctr)

    price = log.price.astype(np.float64)
    max_price = max(price.max(), 1)
    start = math.log(price[price > 0].min(initial=max_price) / MIN_PRICE_FACTOR)
    # Saved policies depend on the rounding of this finer range.
    valuations = np.exp(np.arange(start, math.log(max_price * MAX_PRICE_FACTOR), GRID_STEP / 4))[::4].copy()
    by_class = [
        _compute_means(log[np.flatnonzero(row_classes == index)], valuations, bids, rules)
        for index in range(len(class_edges) + 1)
    ]
    means = np.pad(np.stack(by_class, axis=1), ((0, 0), (0, 0), (POINT_COUNT, POINT_COUNT)), "edge")
    min_log_valuation = start - POINT_COUNT * GRID_STEP
    means[VALUATION_WON] *= np.exp(min_log_valuation + GRID_STEP * np.arange(means.shape[-1]))
    table = CostTable(
        max_log_lam=compute_max_log_lambda(curve),
        min_log_valuation=min_log_valuation,
        class_edges=class_edges - PctrLevel.from_pctr(log.pctr).mean_log,
        means=means.astype(np.float32, order="C"),
        training_curves=np.zeros((len(METRICS), POINT_COUNT), np.float32),
    )

    chunk_length = min(len(log), REFERENCE_ROWS)
    chunk_curves = predict_chunk_curves(table, log.pctr, chunk_length) / chunk_length
    curves = chunk_curves.mean(axis=0)
    position = find_reference_position(curves[COST], curve.price)
    variance = float(chunk_curves[:, COST, position].var() / (curves[COST, position] ** 2 or 1))
    return table._replace(training_curves=curves, reference_position=position, reference_variance=variance)


def compute_max_log_lambda(curve: SpendCurve) -> float:
    """Return log λ at position 0 of the grid, for a training log whose spend curve is `curve`."""
    return math.log(HEADROOM * curve.lam_for(MIN_SPEND_SHARE * curve.price))


def find_reference_position(costs: np.ndarray, mean_price: float) -> int:
    """Return the first point at which `costs`, in ticks per request, reach REFERENCE_SHARE of `mean_price`."""
    return min(int(np.searchsorted(costs, REFERENCE_SHARE * mean_price)), POINT_COUNT - 1)


def _compute_means(log: Log, valuations: np.ndarray, bids: Formula | Shading, rules: Rules) -> np.ndarray:
    """Return rows of the mean cost, squared cost and win rate of `log`, if all requests had each of `valuations`."""
    if len(parts := split_by_auction_type(log, rules)) > 1:
        means = [_compute_means(part, valuations, bids, part_rules) for part, part_rules in parts]
        return np.average(means, axis=0, weights=[len(part) for part, _ in parts])
    [(log, rules)] = parts
    if isinstance(bids, Shading):
        if rules.first_price or log.first_price is None:
            return _compute_shaded_means(log, valuations, bids, rules)
        bids = Formula()  # A mixed log's second-price rows bid their valuation.
    amounts = np.empty(len(valuations))
    write_bids(valuations, 1.0, bids, amounts)
    amounts = np.minimum(amounts, rules.cap)
    price = np.sort(log.price).astype(np.float64)
    if rules.first_price:
        amounts = np.floor(amounts)
        wins = np.searchsorted(get_min_winning_bid(price, rules), amounts, side="right")
        return np.array([amounts * wins, amounts**2 * wins, wins]) / len(log)
    wins = np.searchsorted(price, amounts, side="right")
    return np.array([np.append(0, price.cumsum())[wins], np.append(0, (price**2).cumsum())[wins], wins]) / len(log)


def _compute_shaded_means(log: Log, valuations: np.ndarray, shading: Shading, rules: Rules) -> np.ndarray:
    requests = Requests.of(log)
    groups = shading.model.assign_groups(requests)
    floor = shading.model.get_binding_floors(requests)
    min_winning_bid = get_min_winning_bid(log.price.astype(np.float64), rules)
    means = np.empty((len(METRICS), len(valuations)))
    for index, valuation in enumerate(valuations):
        bids = shading.shade_grouped_bids(groups, np.full(len(log), valuation), floor)
        won = bids >= min_winning_bid
        paid = bids * won
        # Not `paid @ paid`: BLAS would wake its threads on each call, which takes seconds in all on a busy machine.
        means[:, index] = paid.mean(), np.square(paid).mean(), won.mean()
    return means


def predict_chunk_curves(
    table: CostTable, pctr: np.ndarray, chunk_length: int, metric_count: int = len(METRICS)
) -> np.ndarray:
    """Return [chunk, metric, point]: the first `metric_count` curves of each whole chunk of `chunk_length` requests."""
    chunks = pctr[: len(pctr) // chunk_length * chunk_length].reshape(-1, chunk_length)
    sample = sample_column(chunks, MAX_CHUNK_ROWS)
    with np.errstate(divide="ignore"):
        log_pctr = np.log(sample, dtype=np.float32, order="C")
    curves = np.zeros((len(chunks), metric_count, POINT_COUNT), np.float32)
    histogram = np.empty(table.means.shape[2] - POINT_COUNT + 1, np.int64)
    min_log_pctr = table.min_log_valuation + table.max_log_lam
    weight = chunk_length / sample.shape[1]
    _add_curves(curves, table.means, table.class_edges, min_log_pctr, log_pctr, weight, histogram)
    return curves


def predict_curves(table: CostTable, pctr: np.ndarray) -> np.ndarray:
    """Return [metric, point]: the curves summed over the requests of `pctr`."""
    return predict_chunk_curves(table, pctr, len(pctr))[0]


@jit(_nrt=False)
def _add_curves(
    curves: np.ndarray,
    table_means: np.ndarray,
    class_edges: np.ndarray,
    min_log_pctr: float,
    log_pctr: np.ndarray,
    weight: float,
    histogram: np.ndarray,
) -> None:
    """Add to `curves` those of each row of `log_pctr`, whose entries each represent `weight` requests.

    Args:
        min_log_pctr: The log pCTR whose valuation at position 0 is the first step of `table_means`.
        histogram: A work buffer, with an entry for each step at which a curve can start.
    """
    last_step = len(histogram) - 1
    for chunk in range(len(log_pctr)):
        for step in range(len(histogram)):
            histogram[step] = 0
        log_sum = 0.0
        request_count = 0
        for entry in log_pctr[chunk]:
            if entry > -math.inf:  # A pCTR of zero bids nothing.
                histogram[int(min(max((entry - min_log_pctr) / GRID_STEP + 0.5, 0), last_step))] += 1
                log_sum += entry
                request_count += 1

        for step in range(last_step + 1):
            if histogram[step] == 0:
                continue
            centered_log_pctr = min_log_pctr + step * GRID_STEP - log_sum / request_count
            pctr_class = 0
            for edge in class_edges:
                pctr_class += centered_log_pctr > edge
            count = np.float32(weight * histogram[step])
            for metric in range(curves.shape[1]):
                curve = curves[chunk, metric]
                means = table_means[metric, pctr_class, step:]
                for point in range(POINT_COUNT):
                    curve[point] += count * means[point]


@jit_inner(_nrt=False, forceinline=True)
def interpolate_curve(curve: np.ndarray, position: float) -> float:
    """Interpolate `curve` linearly at `position`, which is clipped to the grid."""
    position = min(max(position, 0.0), len(curve) - 1.0)
    point = min(int(position), len(curve) - 2)
    return curve[point] + (position - point) * (curve[point + 1] - curve[point])


@jit_inner(_nrt=False, forceinline=True)
def invert_curve(curve: np.ndarray, cost: float) -> float:
    """Return the position at which the increasing `curve` reaches `cost`, or else its nearer end."""
    low = 0
    high = len(curve) - 1
    if cost <= curve[low]:
        return 0.0
    if cost >= curve[high]:
        return float(high)
    while high - low > 1:
        middle = (low + high) // 2
        if curve[middle] < cost:
            low = middle
        else:
            high = middle
    return low + (cost - curve[low]) / (curve[high] - curve[low])
