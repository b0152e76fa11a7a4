"""Parsing and validation of `POST /v1/events` bodies."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie.common import limits
from coterie.common.errors import CoterieError, InvalidInputError, TooLargeError
from coterie.events.payloads import parse_events, parse_json_body
from coterie.events.schemas import EVENT_SCHEMA, REJECTION_SCHEMA
from tests.events.strategies import JSON_VALUES, assert_storable

VALID_EVENT = {"user_id": "007", "event_type": "view", "timestamp": "2024-01-31T10:15:00Z"}
TIMESTAMP = datetime(2024, 1, 31, 10, 15, tzinfo=UTC)


def test_ids_are_preserved_and_integer_ids_become_text():
    batch = parse_events(
        [VALID_EVENT | {"item_id": 7, "order_id": " a/b ", "value": 3, "x": 1}], "UTC"
    )
    assert batch.rows.schema == EVENT_SCHEMA
    assert batch.rejected.schema == REJECTION_SCHEMA
    assert batch.rows.rows() == [
        ("007", "view", TIMESTAMP, "7", None, 3.0, None, None, " a/b ", None)
    ]


def test_empty_batch_has_the_event_schema():
    assert parse_events([], "UTC").rows.schema == EVENT_SCHEMA


@pytest.mark.parametrize(
    "timestamp",
    [
        "2024-01-31T11:15:00+01:00",
        "2024-01-31 11:15",
        "2024-01-31T10:15:00.000000000Z",
        1706696100,
        1706696100.0,
        1706696100000,
        "1706696100000",
        1706696100000000000,
    ],
)
def test_iso_epoch_and_naive_local_timestamps_are_parsed(timestamp):
    batch = parse_events([VALID_EVENT | {"timestamp": timestamp}], "Europe/Paris")
    assert batch.rows["timestamp"].to_list() == [TIMESTAMP]


@pytest.mark.parametrize(
    ("field", "value", "code"),
    [
        ("user_id", None, "missing_field"),
        ("user_id", "  ", "missing_field"),
        ("user_id", True, "wrong_type"),
        ("user_id", 1.5, "wrong_type"),
        ("user_id", "a\0b", "bad_text"),
        ("user_id", "x" * (limits.MAX_ID_LENGTH + 1), "too_long"),
        ("item_id", "\ud800", "bad_text"),
        ("category", "x" * (limits.MAX_TEXT_LENGTH + 1), "too_long"),
        ("event_type", ["view"], "wrong_type"),
        ("value", float("nan"), "bad_number"),
        ("value", float("-inf"), "bad_number"),
        ("value", 10**400, "bad_number"),
        ("quantity", "two\0\ud800", "bad_number"),
        ("timestamp", None, "missing_field"),
        ("timestamp", 0, "bad_timestamp"),
        ("timestamp", "0001-01-01T00:00:00+14:00", "bad_timestamp"),
        ("timestamp", "9999-12-31T23:59:59-12:00", "bad_timestamp"),
        ("timestamp", "03/04/2024", "bad_timestamp"),
        ("timestamp", float("nan"), "bad_timestamp"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_field_rejects_only_its_event_and_is_named_in_the_message(field, value, code):
    body = json.dumps([VALID_EVENT, VALID_EVENT | {field: value}, VALID_EVENT]).encode()
    batch = parse_events(parse_json_body(body), "UTC")
    [(position, actual_code, message)] = batch.rejected.rows()
    assert (batch.rows.height, position, actual_code) == (2, 1, code)
    assert message.startswith(field)
    assert_storable(batch.rejected)


def test_invalid_utf8_rejects_only_its_event():
    body = json.dumps([VALID_EVENT | {"user_id": "@"}, VALID_EVENT]).encode().replace(b"@", b"\xff")
    assert parse_events(parse_json_body(body), "UTC").rejected["position"].to_list() == [0]


@pytest.mark.parametrize("body", [b"", b"{", b'{"events": [1,]}', b"1" * 5000], ids=len)
def test_malformed_json_raises(body):
    with pytest.raises(InvalidInputError, match="not valid JSON"):
        parse_json_body(body)


def test_nesting_limit_ignores_brackets_in_strings():
    max_depth_body = b"[" * limits.MAX_NESTING + b"]" * limits.MAX_NESTING
    assert parse_json_body(max_depth_body)
    assert parse_json_body(json.dumps(["\\", '"' + "[" * 500]).encode())
    with pytest.raises(TooLargeError, match="nested"):
        parse_json_body(b'["\\\\", "]]]",' + max_depth_body + b"]")


def test_container_count_body_size_and_batch_size_are_limited():
    with pytest.raises(TooLargeError, match="objects"):
        parse_json_body(b"[" + b"{}," * limits.MAX_CONTAINERS + b"{}]")
    with pytest.raises(TooLargeError, match="bytes"):
        parse_json_body(b" " * (limits.MAX_BODY_BYTES + 1))
    with pytest.raises(TooLargeError, match="events"):
        parse_events([VALID_EVENT] * (limits.MAX_BATCH_EVENTS + 1), "UTC")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(
        JSON_VALUES
        | st.dictionaries(st.sampled_from(EVENT_SCHEMA.names()), JSON_VALUES, max_size=2).map(
            VALID_EVENT.__or__
        ),
        max_size=4,
    )
)
def test_every_event_is_either_storable_or_rejected(events):
    batch = parse_events(parse_json_body(json.dumps(events).encode()), "America/New_York")
    assert batch.rows.height + batch.rejected.height == len(events)
    assert batch.rows.schema == EVENT_SCHEMA
    assert_storable(batch.rows, batch.rejected)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.binary() | st.text('[]{}"\\,:1 ', max_size=300).map(str.encode))
def test_arbitrary_body_is_parsed_or_raises_with_an_encodable_message(body):
    try:
        parse_json_body(body)
    except CoterieError as error:
        str(error).encode()  # raises if the message has a lone surrogate
