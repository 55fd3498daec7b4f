"""Job execution in this process, in local processes or on a Dask cluster. The last two share one code path."""

import contextlib
import functools
import gc
import importlib
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Executor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

from rtbcore.model.log import Campaign
from rtbcore.studies.jobs import Failure, Job, Outcomes, run_job
from rtbcore.utils.errors import InputError
from rtbcore.utils.files import create_temporary_directory, wrap_write_errors

# There is one worker per core, so extra threads would only cause contention.
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
WORKER_ENVIRONMENT = SINGLE_THREAD_ENVIRONMENT | {
    "PYTHONUNBUFFERED": "1",  # workers are killed, which would lose buffered prints
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # bytes; importing PyTorch must not trigger loky's restart on a leak
}
IDLE_TIMEOUT_SECONDS = 10  # an idle local worker exits after this, which frees its memory
PARENT_POLL_SECONDS = 0.5  # roughly how long a worker outlives a killed parent
CONNECT_TIMEOUT_SECONDS = 10  # a mistyped address should fail soon
WORKER_TIMEOUT_SECONDS = 60  # a cluster may still be starting


class JobResult(NamedTuple):
    """The outcomes of a job that succeeded or failed."""

    job: int  # index in the list of jobs
    outcomes: Outcomes


class Pool(NamedTuple):
    """An executor, and a function that sends a campaign to its workers."""

    executor: Executor
    share_campaign: Callable[[int], Any]  # sends the campaign at an index once, and returns its handle


def run_jobs(
    jobs: Sequence[Job], campaigns: Sequence[Campaign], workers: int, scheduler: str | None
) -> Iterator[JobResult]:
    """Run `jobs` on `campaigns`, and yield each result on completion.

    Args:
        workers: The number of local processes. With 1, jobs run in this process.
        scheduler: The address of a Dask scheduler, to use instead of local processes.
    """
    if scheduler is None and workers == 1:
        for index, job in enumerate(jobs):
            others = [campaigns[other] for other in job.others]
            yield JobResult(index, run_job(job, campaigns[job.campaign], others))
        return

    with create_temporary_directory(Path(tempfile.gettempdir())) as directory:

        def create_pool(size: int) -> contextlib.AbstractContextManager[Pool]:
            if scheduler is None:
                return _open_local_pool(campaigns, size, directory)
            return _connect_cluster(campaigns, scheduler)

        pending = list(range(len(jobs)))
        while pending:
            with create_pool(min(workers, len(pending))) as pool:
                aborted = yield from _run_in_pool(pool, jobs, pending)
            # A crash aborts all of the pool's pending jobs. Jobs start in order, so the first aborted ones were
            # running. Retry each of those in isolation, and report a failure only if it crashes again.
            retry_indices = sorted(aborted)[:workers]
            pending = sorted(aborted)[workers:]
            for index in retry_indices:
                with create_pool(1) as pool:
                    aborted_again = yield from _run_in_pool(pool, jobs, [index])
                if aborted_again:
                    yield JobResult(index, [aborted_again[index]] * len(jobs[index].budgets))


def _run_in_pool(
    pool: Pool, jobs: Sequence[Job], job_indices: Sequence[int]
) -> Generator[JobResult, None, dict[int, Failure]]:
    """Yield the result of each job in `job_indices` on completion; return the failures of aborted jobs, by index."""
    index_by_future = {}
    for index in job_indices:
        job = jobs[index]
        shared = [pool.share_campaign(campaign) for campaign in (job.campaign, *job.others)]
        index_by_future[pool.executor.submit(_run_job_in_worker, job, *shared)] = index

    aborted = {}
    for future in as_completed(index_by_future):
        try:
            outcomes = future.result()
        except (Exception, CancelledError) as error:  # `run_job` itself never raises
            aborted[index_by_future[future]] = Failure(_describe_abort(error))
        else:
            yield JobResult(index_by_future[future], outcomes)
    return aborted


def _describe_abort(error: BaseException) -> str:
    error_type = type(error).__name__
    if isinstance(error, BrokenExecutor) or error_type == "KilledWorker":  # Dask's, which may not be installed
        return f"the worker process crashed ({error_type})"
    return f"the job could not be run ({error_type}: {error})"


def _run_job_in_worker(job: Job, *shared: Campaign | Path) -> Outcomes:
    """Run `job`. `shared` holds the campaigns under Dask, and their file paths in a local pool."""
    import joblib

    campaign, *others = (joblib.load(item, mmap_mode="r") if isinstance(item, Path) else item for item in shared)
    outcomes = run_job(job, campaign, others)
    is_local = isinstance(shared[0], Path)
    if is_local and gc.get_freeze_count() == 0:
        gc.freeze()  # loky collects garbage between jobs, and would rescan every object that the first job loaded
    return outcomes


@contextlib.contextmanager
def _open_local_pool(campaigns: Sequence[Campaign], workers: int, directory: Path) -> Iterator[Pool]:
    """Spawn `workers` processes (fork is unsafe with PyTorch), which memory-map `campaigns` from `directory`."""
    import joblib
    import loky

    def share_campaign(index: int) -> Path:
        path = directory / str(index)
        if not path.exists():
            with wrap_write_errors(f"the workers' copy of the data in {tempfile.gettempdir()} (TMPDIR)"):
                joblib.dump(campaigns[index], path)
        return path

    executor = loky.ProcessPoolExecutor(
        workers,
        timeout=IDLE_TIMEOUT_SECONDS,
        env=WORKER_ENVIRONMENT,
        initializer=_set_up_worker,
        initargs=(os.getpid(), gc.get_threshold()),
    )
    try:
        with _ignore_interrupts():
            executor.submit(int)  # any call starts the workers
        yield Pool(executor, share_campaign)
    finally:
        executor.shutdown(kill_workers=True)


@contextlib.contextmanager
def _ignore_interrupts() -> Iterator[None]:
    """Make child processes ignore SIGINT, on which each would print a traceback. The parent terminates them."""
    if threading.current_thread() is not threading.main_thread():  # only the main thread may set a handler
        yield
        return
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _set_up_worker(parent_pid: int, gc_thresholds: tuple[int, ...]) -> None:
    """Adopt the parent's `gc_thresholds`, which speed up importing PyTorch, and monitor `parent_pid`."""
    gc.set_threshold(*gc_thresholds)
    _exit_with_parent(parent_pid)


def _exit_with_parent(parent_pid: int) -> None:
    """Start a thread that terminates this worker when the process `parent_pid` exits."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(PARENT_POLL_SECONDS)
        os._exit(1)

    if os.name == "posix":  # elsewhere the parent may be a launcher; idle workers exit on their timeout
        threading.Thread(target=poll_parent, daemon=True).start()


@contextlib.contextmanager
def _connect_cluster(campaigns: Sequence[Campaign], address: str) -> Iterator[Pool]:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('`scheduler=` needs Dask: install the extra, as in pip install ".[cluster]"') from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the Dask scheduler at {address}: {error}") from error

    @functools.cache
    def share_campaign(index: int) -> Any:
        # Broadcast, so that a worker crash loses no data.
        (future,) = client.scatter([campaigns[index]], broadcast=True, hash=False)
        return future

    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
        except TimeoutError:
            raise InputError(f"the Dask scheduler at {address} has no workers") from None
        _validate_installation(client, address)
        yield Pool(client.get_executor(pure=False), share_campaign)


def _validate_installation(client: Any, address: str) -> None:
    """Raise unless all workers can import rtb, and also the scheduler at `address`, which unpickles the jobs."""

    def get_import_error() -> str | None:  # nested, so that it is pickled by value
        try:
            importlib.import_module("rtbcore.studies")
        except ImportError as error:
            return str(error)
        return None

    errors = {f"scheduler at {address}": client.run_on_scheduler(get_import_error)}
    errors |= {f"worker at {worker}": error for worker, error in client.run(get_import_error).items()}
    for node, error in errors.items():
        if error:
            raise InputError(
                f"the Dask {node} cannot import rtb ({error}): install it for the scheduler and for every worker"
            )
