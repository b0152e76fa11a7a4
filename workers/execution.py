"""Claims and runs jobs, for Celery workers, the embedded runner and the command line."""

import threading
from collections.abc import Collection
from datetime import timedelta
from pkgutil import resolve_name
from typing import Any

from coterie.context import AppContext
from coterie.db import jobs
from coterie.db.records import Job
from coterie.job_specs import JOB_SPECS, JobKind
from coterie.jobs.attempt import JobAttempt


def run_job(context: AppContext, job: Job, stop_event: threading.Event | None = None) -> None:
    """Run a claimed `job` until it finishes or `stop_event` is set."""
    spec = JOB_SPECS[job.kind]
    handler = _run_isolated_handler if spec.is_isolated else resolve_name(spec.handler)
    JobAttempt(context, job, stop_event).run_handler(handler)


def run_next_job(
    context: AppContext, stop_event: threading.Event, kinds: Collection[JobKind] = JOB_SPECS
) -> bool:
    """Claim and run the oldest claimable job of `kinds`. Return False if none was claimed."""
    if stop_event.is_set():
        return False
    with context.database.begin_write() as tx:
        job = jobs.claim_job(tx, timedelta(seconds=context.settings.lease_seconds), kinds)
    if job:
        run_job(context, job, stop_event)
    return job is not None


def _run_isolated_handler(attempt: JobAttempt) -> Any:
    job = attempt.job
    return attempt.run_isolated(
        JOB_SPECS[job.kind].handler,
        attempt.start_stage(job.kind),
        lease_token=job.token,
        **job.parameters,
    )
