"""When Postgres, Redis or the disk fails, reads continue, and no process needs a restart."""

import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from redis import Redis

from coterie.common.errors import UnavailableError
from coterie.db import shared_state
from tests.helpers import (
    USER_ID,
    build_event,
    copy_installation,
    find_child_pids,
    get_stored_job,
    list_stored_jobs,
    read_continuously,
    request_rebuild,
    scrape_metrics,
    send_events,
)
from tests.installation import CLI_PATH, wait_for_job
from tests.servers import require_binary, wait_until
from workers.schedule import run_tick

pytestmark = pytest.mark.slow

DISK_BYTES = 24 << 20


def get_readiness(client):
    return client.get("/readyz").raise_for_status().json()["status"]


def test_a_rebuild_is_retried_after_a_postgres_crash(
    dedicated_postgres, redis, create_installation, built_installation
):
    installation = create_installation(
        database_url=dedicated_postgres.create_database(), broker_url=redis.url, lease_seconds=6
    )
    copy_installation(installation, built_installation)
    worker = installation.start_command("worker")
    beat = installation.start_command("beat")
    client = installation.start_server()
    with read_continuously(client) as served_releases:
        job_id = request_rebuild(client)
        wait_until(lambda: get_stored_job(installation, job_id).stage == "train")
        send_events(client, build_event(event_id="before")).raise_for_status()
        dedicated_postgres.stop("immediate")

        response = send_events(client, build_event(event_id="during"))
        assert (response.status_code, response.json()["code"]) == (503, "database_unavailable")
        assert response.headers["Retry-After"]
        wait_until(lambda: get_readiness(client) == "degraded")
        metrics = scrape_metrics(client)
        assert (metrics["database_up",], metrics["release_id",]) == (0, 1)
        expected_log_text = f'"a job attempt was aborted", "job": {job_id},'
        wait_until(lambda: expected_log_text in worker.log.read_text(), 300)

        dedicated_postgres.start()
        events = [build_event(event_id="before"), build_event(event_id="during")]
        counts = send_events(client, *events).json()
        assert (counts["accepted"], counts["duplicates"]) == (1, 1)
        assert wait_for_job(client, job_id)["status"] == "succeeded"
        wait_until(lambda: served_releases == {1, 2} and get_readiness(client) == "ready")
    assert [process.poll() for process in (worker, beat, client.process)] == [None] * 3


def test_postgres_ends_a_session_that_stalls_while_holding_the_state_lock(production_installation):
    context = production_installation.context

    def hold_lock_until_another_session_ticks():
        with context.database.begin_write() as tx, ThreadPoolExecutor() as executor:
            shared_state.lock_state(tx)
            executor.submit(run_tick, context).result(120)

    with pytest.raises(UnavailableError):
        hold_lock_until_another_session_ticks()
    assert list_stored_jobs(production_installation, "cleanup")


def test_jobs_run_after_redis_restarts_or_is_flushed(production_installation, redis):
    processes = [production_installation.start_command(command) for command in ("worker", "beat")]
    client = production_installation.start_server()
    wait_until(lambda: list_stored_jobs(production_installation, "cleanup"))
    with read_continuously(client):
        redis.stop()
        send_events(client, build_event()).raise_for_status()
        job_id = client.post("/v1/admin/drift-checks").raise_for_status().json()["id"]
        wait_until(
            lambda: all('"level": "error"' in process.log.read_text() for process in processes)
        )
        redis.start()
        assert wait_for_job(client, job_id)["status"] == "succeeded"

        with Redis.from_url(redis.url) as redis_client:
            redis_client.flushall()
        send_events(client, build_event(event_id="after the flush")).raise_for_status()
        wait_until(lambda: not client.get("/v1/status").json()["unseen_changes"])
    assert [process.poll() for process in processes] == [None] * 2


def test_writes_and_rebuilds_fail_on_a_full_disk_until_space_is_freed(
    built_installation, monkeypatch
):
    """The server's home is on a tmpfs of DISK_BYTES, in a private mount namespace."""
    unshare = [require_binary("unshare", "it is part of util-linux"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this system allows no user namespaces")
    mount_point = built_installation.directory / "disk"
    mount_point.mkdir()
    commands = (
        ["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", mount_point],
        ["cp", "-r", built_installation.home, mount_point],
        ["exec", CLI_PATH],
    )
    script = " && ".join(shlex.join(map(str, command)) for command in commands) + ' "$@"'
    wrapper = built_installation.directory / "coterie-on-tmpfs"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*unshare, "sh", "-c", script])} sh "$@"\n')
    wrapper.chmod(0o700)
    monkeypatch.setattr("tests.installation.CLI_PATH", str(wrapper))
    built_installation.settings |= {"home": str(mount_point / "home"), "lease_seconds": 6}
    client = built_installation.start_server()
    tmpfs_directory = Path(f"/proc/{client.process.pid}/root{mount_point}")

    filesystem = os.statvfs(tmpfs_directory)
    assert filesystem.f_blocks * filesystem.f_frsize == DISK_BYTES

    with read_continuously(client) as served_releases:
        wait_until(lambda: client.get("/v1/map").json()["points"])
        job_id = request_rebuild(client)
        wait_until(lambda: client.get(f"/v1/admin/jobs/{job_id}").json()["stage"] == "train")
        with pytest.raises(OSError, match="No space"):
            (tmpfs_directory / "filler").write_bytes(bytes(DISK_BYTES))
        events = [build_event(event_id=f"e{number}") for number in range(500)]
        response = send_events(client, *events)
        assert response.status_code == 503
        assert "Retry-After" in response.headers
        wait_until(lambda: not find_child_pids(client.process, "coterie.common.isolation"))
        assert client.get("/v1/releases").json()["serving"] == 1

        (tmpfs_directory / "filler").unlink()
        assert send_events(client, *events).json()["accepted"] == 500
        assert client.get(f"/v1/users/{USER_ID}").json()["event_count"] == 524
        wait_for_job(client, job_id)
        assert wait_for_job(client, request_rebuild(client))["status"] == "succeeded"
        wait_until(lambda: max(served_releases) > 1)
