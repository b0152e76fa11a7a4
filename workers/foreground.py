"""Runs a job in the calling process and waits for it, for the command line."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from coterie.common.errors import ConflictError
from coterie.context import AppContext
from coterie.db import jobs
from coterie.db.records import Job
from coterie.job_specs import JobKind
from coterie.jobs.service import cancel_job, get_job
from workers.execution import run_job

POLL_SECONDS = 0.1


def run_foreground_job(
    context: AppContext, kind: JobKind, parameters: dict[str, Any], on_poll: Callable[[Job], None]
) -> Job:
    """Enqueue a job, and return it once it has finished. `on_poll` receives each state read.

    The job runs in this process as soon as its concurrency group is free, unless a worker claims
    it first. Any exception, including KeyboardInterrupt, cancels it.
    """
    lease = timedelta(seconds=context.settings.lease_seconds)
    with context.database.begin_write() as tx:
        job = jobs.enqueue_job(tx, kind, "the command line", parameters)
        claimed_job = jobs.claim_job(tx, lease, job_ids=[job.id])
    thread = None
    try:
        while not job.is_finished:
            if claimed_job:
                thread = threading.Thread(target=run_job, args=(context, claimed_job))
                thread.start()
            if thread and thread.is_alive():
                thread.join(POLL_SECONDS)
                claimed_job = None
            else:
                time.sleep(POLL_SECONDS)
                with context.database.begin_write() as tx:
                    claimed_job = jobs.claim_job(tx, lease, job_ids=[job.id])
            job = get_job(context, job.id)
            on_poll(job)
    except BaseException:
        with suppress(ConflictError):  # the job has already finished
            cancel_job(context, job.id)
        raise
    finally:
        if thread:
            thread.join()
    return job
