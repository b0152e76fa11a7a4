"""One attempt at a job: renews its lease, reports its progress, and records its outcome."""

import logging
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from coterie.common.errors import CoterieError, ModelRejectedError, UnavailableError
from coterie.common.isolation import run_isolated
from coterie.common.types import ProgressCallback
from coterie.context import AppContext
from coterie.db import jobs, shared_state
from coterie.db.database import Transaction
from coterie.db.records import Job, JobStatus

log = logging.getLogger(__name__)

# Bounds the delay until other processes see progress, and until a cancelled job stops.
HEARTBEAT_SECONDS = 0.5


class WorkerShutdownError(Exception):
    """The worker received a stop request, and must requeue its job."""


class JobAttempt:
    """Runs a claimed `job`. Setting `stop_event` interrupts the attempt and requeues the job."""

    def __init__(
        self, context: AppContext, job: Job, stop_event: threading.Event | None = None
    ) -> None:
        self.context = context
        self.job = job
        self.stop_event = stop_event or threading.Event()
        self._stage: str | None = None
        self._progress = 0.0
        self._start_time = time.monotonic()
        self._lease_error: jobs.LeaseLostError | None = None
        self._has_succeeded = False

    def run_handler(self, handler: Callable[["JobAttempt"], dict[str, Any] | None]) -> None:
        """Call `handler` with this attempt, and record its result or its error.

        If the database or the storage is unavailable, the lease expires and the job is retried.
        """
        self._log_event("a job started")
        finish_event = threading.Event()
        threading.Thread(
            target=self._renew_lease_until,
            args=(finish_event,),
            name=f"heartbeat-{self.job.id}",
            daemon=True,
        ).start()
        try:
            self._run_and_record_outcome(handler)
        except (jobs.LeaseLostError, UnavailableError) as error:
            self._log_event("a job attempt was aborted", logging.WARNING, cause=str(error))
        finally:
            finish_event.set()

    def start_stage(self, name: str, start: float = 0, end: float = 1) -> ProgressCallback:
        """Return the callback of a stage that spans the job's progress from `start` to `end`.

        This method and the callback raise LeaseLostError after a cancellation or a takeover,
        WorkerShutdownError once `stop_event` is set, and CoterieError after `job_hours`.
        """

        def report_progress(share: float) -> None:
            if self._lease_error:
                raise self._lease_error
            if self.stop_event.is_set():
                raise WorkerShutdownError
            if time.monotonic() - self._start_time > self.context.settings.job_hours * 3600:
                raise CoterieError(
                    f"the job timed out: setting job_hours is {self.context.settings.job_hours:g}"
                )
            self._stage, self._progress = name, max(self._progress, start + (end - start) * share)

        report_progress(0)
        return report_progress

    def run_isolated(self, function: str, progress: ProgressCallback, **arguments: Any) -> Any:
        """Return the result of "module:function", called in a subprocess with `settings` added."""
        return run_isolated(
            function, progress, settings=self.context.settings.dump_for_subprocess(), **arguments
        )

    def mark_succeeded(self, tx: Transaction, result: dict[str, Any]) -> None:
        """Finish the job in `tx`, so that its status commits together with the handler's writes.

        Raise LeaseLostError if this attempt no longer holds the lease.
        """
        jobs.finish_job(tx, self.job, "succeeded", result=result)
        self._has_succeeded = True

    def _run_and_record_outcome(
        self, handler: Callable[["JobAttempt"], dict[str, Any] | None]
    ) -> None:
        try:
            result = handler(self)
            if not self._has_succeeded:
                with self.context.database.begin_write() as tx:
                    self.mark_succeeded(tx, result or {})
            self._log_event("a job succeeded")
        except jobs.LeaseLostError:
            raise
        except UnavailableError as error:
            with self.context.database.begin_write() as tx:
                jobs.record_transient_error(tx, self.job, str(error))
            raise
        except WorkerShutdownError:
            with self.context.database.begin_write() as tx:
                jobs.requeue_job(tx, self.job)
            self._log_event("a job was requeued")
        except ModelRejectedError as error:
            self._record_failure("rejected", str(error))
        except (CoterieError, OSError) as error:
            self._record_failure("failed", str(error))
        except Exception as error:
            log.exception("a job raised an internal error", extra={"job": self.job.id})
            self._record_failure("failed", f"{type(error).__name__}: {error}")

    def _record_failure(self, status: JobStatus, message: str) -> None:
        with self.context.database.begin_write() as tx:
            shared_state.lock_state(tx)  # lock order: the shared state, then the job's row
            jobs.renew_lease(tx, self.job, timedelta(0), self._stage, self._progress)
            jobs.finish_job(tx, self.job, status, message)
        # `message` may quote a user's data, so it is stored but not logged.
        self._log_event(f"a job ended as {status}; `coterie jobs --all` shows the error")

    def _renew_lease_until(self, finish_event: threading.Event) -> None:
        lease = timedelta(seconds=self.context.settings.lease_seconds)
        while not finish_event.wait(min(HEARTBEAT_SECONDS, lease.total_seconds() / 4)):
            try:
                with self.context.database.begin_write() as tx:
                    jobs.renew_lease(tx, self.job, lease, self._stage, self._progress)
            except jobs.LeaseLostError as error:
                self._lease_error = error
                return
            except (UnavailableError, OSError):
                continue  # the outage may end before the lease expires

    def _log_event(self, message: str, level: int = logging.INFO, **extra_fields: object) -> None:
        fields = {
            "job": self.job.id,
            "kind": self.job.kind,
            "attempt": self.job.attempts,
            "stage": self._stage,
            "seconds": round(time.monotonic() - self._start_time, 1),
        }
        log.log(level, message, extra=fields | extra_fields)
