"""One process, many processes and a cluster give the same runs."""

import sys
import time

import pytest

from bidders import Planner, Rand
from learners import Dqn
from rtbcore import InputError
from rtbcore.studies import Study


@pytest.mark.slow
def test_local_pool_with_worker_crashes_matches_serial_run(campaigns, user_agent, tmp_path):
    agents = [
        Planner(),
        Rand(),
        user_agent("Slow")(crash_marker=str(tmp_path / "died")),
        user_agent("Fatal")(),
    ]
    parallel = Study.run(campaigns[0], agents, seeds=3, jobs=2)
    assert (tmp_path / "died").exists()
    assert [(failure["agent"], failure["seed"]) for failure in parallel.failures] == [("Fatal", 1)]
    assert parallel.runs[:7] == Study.run(campaigns[0], agents[:3], seeds=3, jobs=1).runs


@pytest.mark.slow
def test_dask_cluster_with_worker_crash_matches_serial_run(campaigns, user_file, user_agent, tmp_path):
    distributed = pytest.importorskip("distributed")
    agents = [user_agent("Slow")(crash_marker=str(tmp_path / "died")), Planner(), Dqn(updates=3)]
    user_file.unlink()  # workers share no disk with us
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster:
        distributed_study = Study.run(
            campaigns, agents, seeds=3, train_on_others=True, scheduler=cluster.scheduler_address
        )
    assert (tmp_path / "died").exists()
    assert (distributed_study.failures, distributed_study.runs) == (
        [],
        Study.run(campaigns, agents, seeds=3, train_on_others=True, jobs=1).runs,
    )


@pytest.mark.slow
@pytest.mark.parametrize("node", ["scheduler", "worker"])
def test_dask_cluster_without_rtb_raises(campaigns, monkeypatch, node):
    distributed = pytest.importorskip("distributed")
    # The scheduler runs in this process, so the module must be put back afterwards.
    monkeypatch.setitem(sys.modules, "rtbcore.studies", sys.modules["rtbcore.studies"])

    def uninstall():
        sys.modules["rtbcore.studies"] = None

    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=True, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        run_on_node = client.run if node == "worker" else client.run_on_scheduler
        run_on_node(uninstall)
        with pytest.raises(InputError, match=f"Dask {node} at .* cannot import rtb"):
            Study.run(campaigns[0], [Planner()], scheduler=cluster.scheduler_address)


@pytest.mark.slow
def test_local_worker_with_memory_growth_is_not_restarted(campaigns, recwarn):
    class MemoryGrowingAgent(Rand):
        def fit(self, task):
            super().fit(task)
            sys.retained_buffer = b"x" * 350_000_000  # loky's own limit is 300 MB,
            time.sleep(1.1)  # which it checks once a second

    study = Study.run(campaigns[0], [MemoryGrowingAgent()], seeds=4, jobs=2)
    assert len(study.runs) == 4
    assert [str(warning.message) for warning in recwarn] == []
