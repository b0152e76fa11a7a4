"""No acknowledged event is lost, and none is stored twice."""

import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.helpers import build_event, list_stored_jobs, request_rebuild, send_events
from tests.installation import TEST_KEYS
from tests.servers import is_listening, wait_until

pytestmark = pytest.mark.slow


def build_batch(event_numbers):
    return [build_event(f"user-{number % 37}", f"e{number}") for number in event_numbers]


def read_event_ids(installation):
    with installation.context.database.begin_read() as tx:
        return tx.exec_driver_sql("SELECT event_id FROM events").scalars().all()


@pytest.mark.parametrize(
    "empty_installation",
    [pytest.param("sqlite", marks=pytest.mark.quick_fault), "postgres"],
    indirect=True,
)
def test_a_killed_api_has_stored_every_acknowledged_event_and_no_partial_batch(empty_installation):
    event_count, batch_size = 15_000, 50
    client = empty_installation.start_server()
    acknowledged_ids, kill_event = [], threading.Event()

    def send_batch(start):
        events = build_batch(range(start, start + batch_size))
        try:
            send_events(client, *events).raise_for_status()
        except httpx.TransportError:
            return
        acknowledged_ids.extend(event["event_id"] for event in events)
        if len(acknowledged_ids) > 1000 and not kill_event.is_set():
            kill_event.set()
            client.process.kill()

    with ThreadPoolExecutor(8) as executor:
        list(executor.map(send_batch, range(0, event_count, batch_size)))
    assert kill_event.is_set()
    stored_ids = read_event_ids(empty_installation)
    assert set(acknowledged_ids) <= set(stored_ids)
    assert len(stored_ids) % batch_size == 0
    assert len(stored_ids) < event_count

    restarted_client = empty_installation.start_server()
    for start in range(0, event_count, 500):
        send_events(restarted_client, *build_batch(range(start, start + 500))).raise_for_status()
    stored_ids = read_event_ids(empty_installation)
    assert len(stored_ids) == len(set(stored_ids)) == event_count


def test_overlapping_batches_from_concurrent_clients_store_each_event_once(empty_installation):
    client = empty_installation.start_server("--workers", 2)
    rng = random.Random(0)
    batches = [rng.sample(range(3000), 100) for _ in range(160)]
    with ThreadPoolExecutor(16) as executor:
        responses = executor.map(lambda batch: send_events(client, *build_batch(batch)), batches)
    accepted_count = sum(response.raise_for_status().json()["accepted"] for response in responses)
    assert accepted_count == len(read_event_ids(empty_installation)) == len(set().union(*batches))


def test_twenty_concurrent_requests_enqueue_one_rebuild(production_installation):
    client = production_installation.start_server("--workers", 2)
    with ThreadPoolExecutor(20) as executor:
        assert len(set(executor.map(request_rebuild, [client] * 20))) == 1
    rebuilds = list_stored_jobs(production_installation, "rebuild")
    assert sum(not job.is_finished for job in rebuilds) == 1


@pytest.mark.parametrize("worker_count", [1, 2])
def test_a_request_in_flight_completes_after_sigterm(create_installation, worker_count):
    installation = create_installation()
    client = installation.start_server("--workers", worker_count)
    body = json.dumps({"events": build_batch([1])}).encode()
    request_head = (
        "POST /v1/events HTTP/1.1\r\n"
        "Host: 127.0.0.1\r\n"
        f"Authorization: Bearer {TEST_KEYS['write']}\r\n"
        "Expect: 100-continue\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", client.base_url.port), 60) as connection:
        connection.sendall(request_head.encode())
        assert b"100 Continue" in connection.recv(1000)
        client.process.terminate()
        wait_until(lambda: not is_listening(client.base_url.port), 15)
        connection.sendall(body)
        assert b"200 OK" in connection.recv(1000)
    assert client.process.wait(60) == 0
    assert read_event_ids(installation) == ["e1"]
