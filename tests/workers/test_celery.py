import json

from tests.helpers import copy_installation, list_stored_jobs, read_continuously, request_rebuild
from tests.installation import wait_for_job
from tests.servers import wait_until


def list_job_statuses(installation, kind):
    return [job.status for job in list_stored_jobs(installation, kind)]


def test_a_celery_worker_runs_a_rebuild_while_reads_continue(
    create_installation, built_installation, postgres, redis
):
    installation = create_installation(
        database_url=postgres.create_database(), broker_url=redis.url, shard_users=150
    )
    copy_installation(installation, built_installation)
    worker = installation.start_command("worker")
    beat = installation.start_command("beat")
    client = installation.start_server()
    with read_continuously(client) as served_releases:
        job = wait_for_job(client, request_rebuild(client))
        assert (job["status"], job["result"]) == ("succeeded", {"release": 2, "serving": True})
        wait_until(lambda: served_releases == {1, 2})
    assert list_job_statuses(installation, "encode") == ["succeeded"] * 2
    assert installation.context.storage.list_directories("work") == []
    # Only a tick enqueues this cleanup, so it shows that beat's messages arrive.
    wait_until(lambda: list_job_statuses(installation, "cleanup") == ["succeeded"])
    for process in (worker, beat):
        process.terminate()
        assert process.wait(60) == 0
    log_lines = worker.log.read_text().splitlines()
    records = [json.loads(line) for line in log_lines if line.startswith("{")]
    logged_events = [(record["message"], record.get("kind")) for record in records]
    assert ("a job succeeded", "rebuild") in logged_events
