"""Runs jobs and the schedule in threads of `coterie serve`, when no broker is configured."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from coterie.common.errors import UnavailableError
from coterie.context import AppContext
from coterie.job_specs import CONCURRENCY_GROUPS
from workers.execution import run_next_job
from workers.schedule import TICK_SECONDS, run_tick

log = logging.getLogger(__name__)


class EmbeddedRunner:
    """One scheduler thread, and one job thread for each concurrency group."""

    def __init__(self, context: AppContext) -> None:
        self._context = context
        self._stop_event = threading.Event()
        self._wake_event = threading.Event()
        self._executor = ThreadPoolExecutor(len(CONCURRENCY_GROUPS), "job")
        self._scheduler = threading.Thread(target=self._run_scheduler, name="tick", daemon=True)

    def start(self) -> None:
        self._scheduler.start()

    def notify_worker(self) -> None:
        """Run the next tick immediately, so that a job just enqueued starts without delay."""
        self._wake_event.set()

    def stop(self) -> None:
        """Interrupt the running jobs, and block until they are requeued."""
        self._stop_event.set()
        self.notify_worker()
        self._scheduler.join()
        self._executor.shutdown(cancel_futures=True)

    def _run_scheduler(self) -> None:
        while not self._stop_event.is_set():
            self._wake_event.clear()
            try:
                for _ in run_tick(self._context):
                    self._executor.submit(self._run_next_job)
            except Exception as error:  # one failed tick must not end the scheduler thread
                log.warning(
                    "the tick failed: %s", error, exc_info=not isinstance(error, UnavailableError)
                )
            self._wake_event.wait(TICK_SECONDS)

    def _run_next_job(self) -> None:
        try:
            if run_next_job(self._context, self._stop_event):
                self.notify_worker()
        except Exception:  # the executor would discard it, since nothing reads the future
            log.exception("a job could not be run")
