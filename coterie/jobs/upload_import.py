"""The import job, which imports an uploaded file."""

from coterie.jobs.attempt import JobAttempt


def run_upload_import(attempt: JobAttempt) -> None:
    """Import the upload in a subprocess, then delete it.

    The deletion follows the commit of the job's success, so that a retry can read the upload.
    """
    parameters, progress = attempt.job.parameters, attempt.start_stage("import")
    result = attempt.run_isolated(
        "coterie.ingestion.uploads:import_upload",
        progress,
        lease_token=attempt.job.token,
        **parameters,
    )
    with attempt.context.database.begin_write() as tx:
        attempt.mark_succeeded(tx, result)
    attempt.context.storage.delete_directory(f"uploads/{parameters['upload']}")
