"""When a worker, a stage or beat dies or stalls, reads continue and every job finishes."""

import os
import resource
import signal
import time
from pathlib import Path

import psycopg
import pytest

from coterie.db import releases
from tests.helpers import (
    STAGE_FUNCTIONS,
    build_event,
    find_child_pids,
    get_stored_job,
    is_running,
    list_stored_jobs,
    read_continuously,
    request_rebuild,
    send_events,
    suspend_stage,
)
from tests.installation import wait_for_job
from tests.servers import wait_until

pytestmark = pytest.mark.slow

# Short, since a retry waits for it, but eight heartbeats long, so that load does not expire it.
KILL_TEST_LEASE_SECONDS = 4


def start_all_processes(installation):
    """Start a worker, beat and the API concurrently. Return the worker and an API client."""
    worker = installation.start_command("worker")
    installation.start_command("beat")
    return worker, installation.start_server()


def list_release_ids(installation):
    with installation.context.database.begin_read() as tx:
        return [record.id for record in releases.list_recent_releases(tx, 10)]


def list_rebuild_ids(installation):
    return [job.id for job in list_stored_jobs(installation, "rebuild")]


def run_cleanup(client):
    wait_for_job(client, client.post("/v1/admin/cleanups").json()["id"])


@pytest.mark.parametrize(
    "stage",
    [
        pytest.param(stage, marks=[pytest.mark.quick_fault] if stage == "snapshot" else [])
        for stage in STAGE_FUNCTIONS
    ],
)
def test_a_rebuild_is_retried_after_its_worker_is_killed(production_installation, stage):
    installation = production_installation
    installation.settings["lease_seconds"] = KILL_TEST_LEASE_SECONDS
    worker, client = start_all_processes(installation)
    with read_continuously(client) as served_releases:
        job_id = request_rebuild(client)
        stage_pid = suspend_stage(installation, worker, job_id, stage)
        worker.kill()
        os.kill(stage_pid, signal.SIGCONT)
        wait_until(lambda: not is_running(stage_pid))
        assert list_release_ids(installation) == [1]
        installation.start_command("worker")
        job = wait_for_job(client, job_id)
        assert (job["status"], job["attempts"]) == ("succeeded", 2)
        wait_until(lambda: served_releases == {1, 2})
    wait_until(lambda: not list(installation.home.glob("scratch/*/")))


@pytest.mark.quick_fault
def test_a_worker_killed_while_publishing_leaves_no_partial_release(production_installation):
    installation = production_installation
    installation.settings["lease_seconds"] = KILL_TEST_LEASE_SECONDS
    worker, client = start_all_processes(installation)
    blocked_lock_query = (
        "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'community_history'::regclass"
    )
    with read_continuously(client) as served_releases:
        job_id = request_rebuild(client)
        with psycopg.connect(installation.settings["database_url"]) as connection:
            # The publishing transaction blocks here after it has inserted the release's row.
            connection.execute("LOCK community_history IN EXCLUSIVE MODE")
            wait_until(lambda: connection.execute(blocked_lock_query).fetchone(), 300)
            worker.kill()
            worker.wait()
        assert list_release_ids(installation) == [1]
        installation.start_command("worker")
        job = wait_for_job(client, job_id)
        assert (job["status"], job["attempts"]) == ("succeeded", 2)
        assert list_release_ids(installation) == [job["result"]["release"], 1]
        wait_until(lambda: served_releases == set(list_release_ids(installation)))
        run_cleanup(client)
    assert len(installation.context.storage.list_directories("releases")) == 2


def simulate_oom_kill(pid):
    os.kill(pid, signal.SIGKILL)


def limit_address_space(pid):
    """Set RLIMIT_AS to the process's current size, so that its next mmap fails with ENOMEM."""
    size_bytes = int(Path(f"/proc/{pid}/statm").read_text().split()[0]) * resource.getpagesize()
    resource.prlimit(pid, resource.RLIMIT_AS, (size_bytes, size_bytes))


def is_idle(pid):
    """Return whether the process is sleeping, and used no CPU time for half a second."""

    def read_state_and_cpu_time():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return fields[0], fields[11:13]

    _, cpu_time = read_state_and_cpu_time()
    time.sleep(0.5)
    return read_state_and_cpu_time() == ("S", cpu_time)


@pytest.mark.parametrize("exhaust_memory", [simulate_oom_kill, limit_address_space])
def test_a_stage_without_memory_fails_only_its_job_and_names_the_cause(
    built_installation, exhaust_memory
):
    built_installation.settings["lease_seconds"] = 6
    client = built_installation.start_server()
    with read_continuously(client):
        job_id = request_rebuild(client)
        # While training is suspended, the encoding process finishes its imports and waits for its
        # arguments. So the fault always occurs at the same point.
        train_pid = suspend_stage(built_installation, client.process, job_id, "train")
        (encode_pid,) = find_child_pids(client.process, STAGE_FUNCTIONS["encode"])
        wait_until(lambda: is_idle(encode_pid))
        exhaust_memory(encode_pid)
        os.kill(train_pid, signal.SIGCONT)
        job = wait_for_job(client, job_id)
        assert (job["status"], job["stage"]) == ("failed", "encode")
        assert wait_for_job(client, request_rebuild(client))["result"]["release"] == 2
    assert "memory" in job["error"]


def test_a_stalled_worker_that_resumes_after_a_takeover_publishes_nothing(production_installation):
    installation = production_installation
    stalled_worker, client = start_all_processes(installation)
    with read_continuously(client):
        job_id = request_rebuild(client)
        stage_pid = suspend_stage(installation, stalled_worker, job_id, "communities and index")
        stalled_worker.send_signal(signal.SIGSTOP)
        os.kill(stage_pid, signal.SIGCONT)  # the stage continues, and writes a complete release
        try:
            installation.start_command("worker")
            assert wait_for_job(client, job_id)["attempts"] == 2
            assert not is_running(stage_pid)
        finally:
            stalled_worker.send_signal(signal.SIGCONT)
        expected_log_text = f'"a job attempt was aborted", "job": {job_id},'
        wait_until(lambda: expected_log_text in stalled_worker.log.read_text())
        assert list_release_ids(installation) == [2, 1]
        run_cleanup(client)
    assert len(installation.context.storage.list_directories("releases")) == 2


@pytest.mark.parametrize("command", ["worker", "serve"])
def test_sigterm_to_a_process_and_its_stages_requeues_the_job(request, create_client, command):
    fixture_name = "production_installation" if command == "worker" else "built_installation"
    installation = request.getfixturevalue(fixture_name)
    job_id = request_rebuild(create_client(installation))
    if command == "worker":
        installation.start_command("beat")
        process = installation.start_command("worker")
    else:
        process = installation.start_command("serve", "--port", 0)
    wait_until(lambda: get_stored_job(installation, job_id).stage == "train")
    stage_pids = find_child_pids(process, "coterie.common.isolation")
    assert stage_pids
    process.terminate()
    for pid in stage_pids:
        os.kill(pid, signal.SIGTERM)
    assert process.wait(60) == 0
    job = get_stored_job(installation, job_id)
    assert (job.status, job.attempts) == ("queued", 0)
    assert not any(map(is_running, stage_pids))


def test_two_beats_enqueue_one_rebuild_and_killing_them_stops_only_the_schedule(
    production_installation,
):
    installation = production_installation
    installation.settings["rebuild_schedule"] = "* * * * *"
    beats = [installation.start_command("beat") for _ in range(2)]
    installation.start_command("worker")
    client = installation.start_server()
    send_events(client, build_event()).raise_for_status()
    wait_until(lambda: len(list_rebuild_ids(installation)) > 1)
    for beat in beats:
        beat.kill()
    scheduled_job_id, _ = list_rebuild_ids(installation)
    assert wait_for_job(client, scheduled_job_id)["status"] == "succeeded"
    requested_job_id = client.post("/v1/admin/drift-checks").json()["id"]
    assert wait_for_job(client, requested_job_id)["status"] == "succeeded"
    assert list_rebuild_ids(installation) == [scheduled_job_id, 1]

    send_events(client, build_event(event_id="later")).raise_for_status()
    installation.start_command("beat")
    wait_until(lambda: not client.get("/v1/status").json()["unseen_changes"])
