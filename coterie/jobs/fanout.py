"""Distributes encoding over workers. Each shard is a job, so a dead worker's shard is retried."""

import shutil
import time
from datetime import timedelta
from typing import Any

from coterie.common.errors import CoterieError
from coterie.common.types import ProgressCallback
from coterie.db import jobs
from coterie.jobs.attempt import HEARTBEAT_SECONDS, JobAttempt
from coterie.pipeline.building import Workspace


def encode_on_workers(
    attempt: JobAttempt, workspace: Workspace, progress: ProgressCallback
) -> None:
    """Fill `workspace.shards_directory` through one `encode` job for each shard.

    Raise CoterieError if one of those jobs fails or is cancelled.
    """
    storage, prefix = attempt.context.storage, f"work/{attempt.job.token}"
    staging_directory = workspace.directory / "parts"
    attempt.run_isolated(
        "coterie.pipeline.encoding:split_snapshot",
        progress,
        snapshot_directory=workspace.snapshot_directory,
        output_directory=staging_directory,
    )
    shard_names = sorted(path.name for path in staging_directory.iterdir())
    shutil.copytree(workspace.encoder_directory, staging_directory / "encoder")
    for name in ("encoder", *shard_names):
        storage.put_directory(staging_directory / name, f"{prefix}-{name}")

    parameters = [
        {"snapshot": f"{prefix}-{name}", "encoder": f"{prefix}-encoder"} for name in shard_names
    ]
    output_names = _run_shard_jobs(attempt, parameters, progress)

    for name, output_name in zip(shard_names, output_names, strict=True):
        shutil.copytree(
            storage.fetch_directory(output_name, staging_directory),
            workspace.shards_directory / name,
        )
        storage.delete_directory(output_name)
    for name in (*shard_names, "encoder"):  # after a failure, the cleanup job deletes these
        storage.delete_directory(f"{prefix}-{name}")


def encode_shard(attempt: JobAttempt) -> dict[str, Any]:
    """Handle an `encode` job. Its parameters and its result are storage directory names."""
    storage, parameters = attempt.context.storage, attempt.job.parameters
    output_name = f"work/{attempt.job.token}"
    with attempt.context.create_temp_directory() as temp_directory:
        attempt.run_isolated(
            "coterie.pipeline.encoding:encode_users",
            attempt.start_stage("encode"),
            snapshot_directory=storage.fetch_directory(parameters["snapshot"], temp_directory),
            encoder_directory=storage.fetch_directory(parameters["encoder"], temp_directory),
            output_directory=temp_directory / "output",
        )
        storage.put_directory(temp_directory / "output", output_name)
    return {"shard": output_name}


def _run_shard_jobs(
    attempt: JobAttempt, shard_parameters: list[dict[str, str]], progress: ProgressCallback
) -> list[str]:
    """Enqueue one job for each shard, wait for them all, and return their outputs' storage names.

    The rebuild's worker claims shards too, so the rebuild finishes even if no other worker runs.
    """
    database = attempt.context.database
    with database.begin_write() as tx:
        jobs.cancel_shard_jobs(tx)
        jobs.require_lease(tx, str(attempt.job.token))
        job_ids = [
            jobs.enqueue_job(tx, "encode", f"part of job {attempt.job.id}", parameters).id
            for parameters in shard_parameters
        ]
    lease = timedelta(seconds=attempt.context.settings.lease_seconds)
    while True:
        with database.begin_write() as tx:
            claimed_job = jobs.claim_job(tx, lease, job_ids=job_ids)
            shard_jobs = [jobs.get_job(tx, job_id) for job_id in job_ids]
        for job in shard_jobs:
            if job.is_finished and job.status != "succeeded":
                raise CoterieError(
                    f"a shard was not encoded (job {job.id}): {job.error or job.status}"
                )
        if claimed_job:
            JobAttempt(attempt.context, claimed_job, attempt.stop_event).run_handler(encode_shard)
        elif all(job.is_finished for job in shard_jobs):
            return [job.result["shard"] for job in shard_jobs if job.result]
        else:
            time.sleep(HEARTBEAT_SECONDS)
        progress(sum(job.is_finished for job in shard_jobs) / len(shard_jobs))
