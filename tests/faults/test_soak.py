"""Rounds of reads, writes, refreshes and release switches against one server process."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.helpers import (
    build_event,
    copy_installation,
    publish_release_copy,
    read_continuously,
    send_events,
)
from tests.installation import wait_for_job

pytestmark = pytest.mark.slow

ROUND_COUNT = 10
WARM_UP_ROUND_COUNT = 4
USERS_PER_ROUND = 80
MAX_GROWTH_KIB = 30_000  # allocators vary the resident size by a few MB


def get_resident_kib(process):
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)]))


def send_user_requests(client, round_index, user_index):
    """Send three reads for the user, and five events for every fourth user."""
    user_id = f"u{user_index:06}"
    for suffix in ("/similar", "/community", ""):
        client.get(f"/v1/users/{user_id}{suffix}").raise_for_status()
    if user_index % 4 == 0:
        events = [build_event(user_id, f"{round_index}-{user_index}-{index}") for index in range(5)]
        assert send_events(client, *events).json()["accepted"] == 5


def test_mixed_load_with_release_switches_causes_no_error_and_no_memory_growth(
    empty_installation, built_installation, shop
):
    copy_installation(empty_installation, built_installation)
    publish_release_copy(empty_installation)
    client = empty_installation.start_server()
    resident_kib = []
    with read_continuously(client) as served_releases, ThreadPoolExecutor(8) as executor:
        for round_index in range(ROUND_COUNT):
            refresh_job_id = client.post("/v1/admin/refreshes").json()["id"]
            send_requests = partial(send_user_requests, client, round_index)
            results = executor.map(send_requests, range(USERS_PER_ROUND))
            release_id = round_index % 2 + 1
            client.post("/v1/admin/rollback", json={"release": release_id}).raise_for_status()
            list(results)  # raises the first error of a request thread
            assert wait_for_job(client, refresh_job_id)["status"] == "succeeded"
            resident_kib.append(get_resident_kib(client.process))
    assert served_releases == {1, 2}
    expected_event_count = len(shop.events) + ROUND_COUNT * USERS_PER_ROUND // 4 * 5
    assert client.get("/v1/data").json()["event_count"] == expected_event_count
    assert resident_kib[-1] - resident_kib[WARM_UP_ROUND_COUNT] < MAX_GROWTH_KIB, resident_kib
    assert '"level": "error"' not in client.process.log.read_text()
