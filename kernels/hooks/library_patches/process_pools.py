"""Makes a `multiprocessing.Pool` fail its tasks when a worker dies. It would wait for them for ever."""

import functools
import threading
from multiprocessing.pool import ApplyResult, Pool
from typing import Any

_WORKER_DIED = (
    "A worker of this pool died with exit code {}, so its task can never finish. If it printed an error, "
    "that has the cause. A worker knows only the functions and classes that were defined before its pool."
)


def _fail(job: Any, error: Exception) -> None:
    """End a pool's unfinished job with an error."""
    if isinstance(job, ApplyResult):
        # Not the job's own method: that of `map` waits for all the other chunks.
        ApplyResult._set(job, 0, (False, error))  # type: ignore[attr-defined]
    else:
        job._set(job._index, (False, error))


def apply() -> None:
    pools: Any = Pool
    handle_workers, join_exited_workers = pools._handle_workers, pools._join_exited_workers
    # Each pool has a thread that watches its workers.
    watched = threading.local()

    @functools.wraps(handle_workers)
    def handle_workers_of(jobs: dict[int, Any], *args: Any) -> None:
        watched.jobs = jobs
        handle_workers(jobs, *args)

    def join_and_report(workers: list[Any]) -> Any:
        before = workers.copy()
        any_exited = join_exited_workers(workers)
        if exit_codes := [worker.exitcode for worker in before if worker not in workers and worker.exitcode]:
            for job in list(watched.jobs.values()):
                _fail(job, RuntimeError(_WORKER_DIED.format(exit_codes[0])))
        return any_exited

    pools._handle_workers = staticmethod(handle_workers_of)
    pools._join_exited_workers = staticmethod(join_and_report)
