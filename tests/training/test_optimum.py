import numpy as np
import pytest

from rtbcore import Formula, Log, Task, make_protocol
from rtbcore.hindsight.optimum import compute_hindsight_optimum
from rtbcore.training.sampling import Drift
from rtbcore.training.simulator import FlightBatch, Simulator, SimulatorOptions
from tests import reference


@pytest.mark.parametrize(
    ("protocol", "formula"),
    [
        (make_protocol(), Formula()),
        (make_protocol(), Formula.named("ortb1", 20)),
        (make_protocol(auction="first"), Formula()),
        (make_protocol("paper", auction="first"), Formula.named("ortb2", 30)),
        (make_protocol("zhang"), Formula()),
        (make_protocol(max_bid=20), Formula()),
    ],
)
def test_flight_optimum_equals_replay_optimum_of_its_rows(protocol, formula, monkeypatch):
    monkeypatch.setattr("rtbcore.training.sampling.PRICE_DRIFT", Drift(0, 0, 0))  # a replay has whole prices
    log = reference.make_random_campaign(rows=40_000).train
    simulator = Simulator(Task(log, protocol, 40_000, 0), SimulatorOptions(formula=formula))
    flights = FlightBatch(simulator, [np.random.default_rng(seed) for seed in range(6)])
    length = simulator.chunk_length
    indexed = simulator.index  # the log, and its copy with a floor
    for value, episodes, budget in zip(flights.compute_optima(), flights.schedule, flights.budgets, strict=True):
        assert (episodes["chunk_count"] == 1).all()
        rows = (length * episodes["first_chunk"][:, None] + np.arange(length)).ravel()
        pctr = indexed.pctr[rows] * episodes["pctr_factor"].repeat(length)
        flight_log = Log(pctr.astype(np.float32), indexed.price[rows], indexed.click[rows])
        assert value == pytest.approx(compute_hindsight_optimum(protocol, flight_log, int(budget)).value, rel=2e-3)
