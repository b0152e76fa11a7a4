"""Job operations for the REST API and the command line."""

from collections.abc import Collection
from typing import Any

from coterie.context import AppContext
from coterie.db import imports, jobs
from coterie.db.records import Job
from coterie.ingestion.undo import undo_import
from coterie.job_specs import NON_ROUTINE_JOB_KINDS, JobKind

DEFAULT_JOB_LIMIT = 20


def enqueue_job(
    context: AppContext, kind: JobKind, reason: str, parameters: dict[str, Any] | None = None
) -> Job:
    """Return the new job, or the queued one that the request was merged into."""
    with context.database.begin_write() as tx:
        return jobs.enqueue_job(tx, kind, reason, parameters)


def get_job(context: AppContext, job_id: int) -> Job:
    """Raise NotFoundError if no job has `job_id`."""
    with context.database.begin_read() as tx:
        return jobs.get_job(tx, job_id)


def list_jobs(
    context: AppContext,
    kinds: Collection[JobKind] = NON_ROUTINE_JOB_KINDS,
    limit: int = DEFAULT_JOB_LIMIT,
) -> list[Job]:
    """Return the newest `limit` jobs of `kinds`, newest first."""
    with context.database.begin_read() as tx:
        return jobs.list_recent_jobs(tx, limit, kinds)


def cancel_job(context: AppContext, job_id: int) -> Job:
    """Cancel the job, and undo what it has imported. Raise ConflictError if it has finished."""
    with context.database.begin_write() as tx:
        job = jobs.cancel_job(tx, job_id)
        records = [
            record for record in imports.list_job_imports(tx, job_id) if record.status != "undone"
        ]
        for record in records:  # if this process dies, the next cleanup completes the undo
            imports.update_import(tx, record.id, status="undoing")
    for record in records:
        undo_import(context, record.id)
    return job
