"""The middleware of every request: request ids, logging and load shedding."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
from fastapi.testclient import TestClient

from app.logs import configure_logging
from app.main import create_app
from tests.helpers import SIMILAR_PATH, USER_ID, build_event, send_events
from tests.installation import TEST_KEYS, build_auth_headers


@pytest.fixture
def capture_logs(built_installation, capsys):
    """A function that configures logging as a server does, and returns a reader of the records."""
    original_handlers, original_level = logging.root.handlers[:], logging.root.level

    def start_capture():
        configure_logging(built_installation.context.settings)
        return lambda: [
            record
            for record in map(json.loads, capsys.readouterr().err.splitlines())
            if not record["logger"].startswith("httpx")
        ]

    yield start_capture
    logging.captureWarnings(False)
    logging.basicConfig(handlers=original_handlers, level=original_level, force=True)


def test_writes_and_errors_are_logged_with_their_id_and_no_private_data(api_client, capture_logs):
    read_records = capture_logs()
    assert api_client.get(SIMILAR_PATH).headers["X-Request-ID"]
    write_response = send_events(
        api_client, build_event(item_id="secret-item"), build_event(timestamp="secret-time")
    )
    api_client.get(SIMILAR_PATH, headers=build_auth_headers("write") | {"X-Request-ID": "trace-7"})
    records = read_records()
    assert [(record["route"], record["status"], record["request_id"]) for record in records] == [
        ("/v1/events", 200, write_response.headers["X-Request-ID"]),
        ("/v1/users/{user_id}/similar", 403, "trace-7"),
    ]
    assert not [text for text in (USER_ID, "secret", *TEST_KEYS.values()) if text in str(records)]


def test_an_invalid_request_id_is_replaced(api_client):
    response = api_client.get("/healthz", headers={"X-Request-ID": "a b"})
    assert " " not in response.headers["X-Request-ID"]


def test_a_logged_traceback_has_the_location_but_not_the_error_message(capture_logs):
    read_records = capture_logs()
    try:
        {}[USER_ID]
    except KeyError:
        logging.getLogger("uvicorn.error").exception("it failed")
    (record,) = read_records()
    assert __file__ in record["trace"]
    assert record["trace"].endswith("KeyError")
    assert USER_ID not in record["trace"]


def test_an_internal_error_response_has_the_request_id(create_installation):
    app = create_app(create_installation().context, notify_worker=lambda: 1 / 0)
    headers = build_auth_headers("admin")
    with TestClient(app, headers=headers, raise_server_exceptions=False) as api_client:
        response = api_client.post("/v1/admin/rebuilds", headers={"X-Request-ID": "trace-8"})
    assert (response.status_code, response.json()["code"]) == (500, "internal_error")
    assert response.headers["X-Request-ID"] == "trace-8"


def test_writes_beyond_max_requests_are_rejected_while_reads_succeed(
    built_installation, create_client
):
    built_installation.settings["max_requests"] = 3
    api_client = create_client(built_installation)
    api_client.headers["Origin"] = "https://shop.example"
    events = [build_event(event_id=f"e{index}") for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        # This transaction holds the write lock, so the three admitted writes stay in flight.
        with built_installation.context.database.begin_write():
            futures = as_completed(
                [pool.submit(send_events, api_client, event) for event in events]
            )
            rejected_responses = [next(futures).result() for _ in range(5)]
            for path in (SIMILAR_PATH, f"/v1/users/{USER_ID}", "/readyz", "/metrics"):
                assert api_client.get(path).status_code == 200
        assert [future.result().json()["accepted"] for future in futures] == [1] * 3
    for response in rejected_responses:
        assert (response.status_code, response.json()["code"]) == (503, "overloaded")
        assert response.headers["Retry-After"]
        assert response.headers["Access-Control-Allow-Origin"] == "*"
    assert send_events(api_client, build_event()).status_code == 200
