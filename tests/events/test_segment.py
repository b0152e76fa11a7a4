"""Translation of Segment and RudderStack messages."""

import gzip
import json
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rudderstack.analytics import Client as RudderClient
from segment.analytics import Client as SegmentClient

from coterie.events.payloads import parse_json_body
from coterie.events.roles import get_event_role
from coterie.events.schemas import (
    ITEM_SCHEMA,
    ITEM_SCOPE,
    LINK_SCHEMA,
    ORDER_SCOPE,
    SCOPED_EVENT_SCHEMA,
    TRAIT_SCHEMA,
)
from coterie.events.segment import translate_messages
from tests.events.strategies import JSON_VALUES, assert_storable

RECEIVED_AT = datetime(2024, 5, 1, 12, tzinfo=UTC)
ORDER = {
    "order_id": 501,
    "currency": "EUR",
    "total": 99,
    "products": [
        {"product_id": "007", "name": "Mug", "category": "Home", "price": 0.1, "quantity": 3},
        {"sku": "B2", "price": "19.50"},
    ],
}


def translate_batch(*messages, default_type=None, **envelope):
    return translate_messages(messages, envelope, RECEIVED_AT, default_type, "UTC")


def build_track_message(event, properties=None, **fields):
    return {"type": "track", "userId": "u", "event": event, "properties": properties} | fields


@pytest.fixture
def recording_server():
    """Yield the URL of a loopback server, and the list of request bodies that it has received."""
    bodies = []

    class RecordingHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            bodies.append(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


@pytest.mark.parametrize("client_class", [SegmentClient, RudderClient], ids=["segment", "rudder"])
def test_messages_from_the_official_clients_are_translated(client_class, recording_server):
    host, bodies = recording_server
    client = client_class("key", host=host, sync_mode=True, max_retries=0)
    order_time = datetime(2023, 3, 4, 5, 6, 7, tzinfo=UTC)
    client.track(anonymous_id="a1", event="Product Viewed", properties=ORDER["products"][0])
    client.identify(42, {"email": "ann@example.com", "firstName": "Ann"}, anonymous_id="a1")
    client.track(42, "Order Completed", ORDER, timestamp=order_time, message_id="m")
    client.alias(7, 42)
    client.page(42, "Toys", "Balls")
    client.screen(42, name="Home")
    client.group(42, "acme", {"email": "office@example.com"})

    envelopes = [parse_json_body(body) for body in bodies]
    messages = [message for envelope in envelopes for message in envelope["batch"]]
    result = translate_messages(messages, envelopes[-1], datetime.now(UTC), None, "UTC")

    assert result.batch.rejected.is_empty()
    assert result.batch.rows.select("user_id", "event_type", "item_id", "category").rows() == [
        ("a1", "view", "007", "Home"),
        ("42", "purchase", "007", "Home"),
        ("42", "purchase", "B2", None),
        ("42", "page", None, "Toys"),
        ("42", "screen", None, None),
    ]
    assert result.batch.rows[1:3].drop("user_id", "event_type", "item_id", "category").rows() == [
        (order_time, 0.3, 3.0, "EUR", "501", "m:0", ORDER_SCOPE),
        (order_time, 19.5, None, "EUR", "501", "m:1", ORDER_SCOPE),
    ]
    assert set(result.items.rows()) == {("007", "Mug", "Home")}
    assert result.traits.rows() == [("42", "email", "ann@example.com"), ("42", "first_name", "Ann")]
    assert result.links.rows() == [("a1", "42"), ("7", "42")]
    assert result.identified_user_ids == ["42"]


@pytest.mark.parametrize(
    ("event", "role"),
    [
        ("Order Completed", "purchase"),
        ("order_completed", "purchase"),
        ("Order Refunded", "return"),
        ("Order Cancelled", "return"),
        ("Order Updated", "ignore"),
        ("Product List Viewed", "ignore"),
        ("Product Removed", "ignore"),
        ("Product Removed from Wishlist", "ignore"),
        ("Checkout Started", "interest"),
        ("Product Added to Wishlist", "interest"),
    ],
)
def test_each_product_line_has_the_role_of_its_event(event, role):
    event_types = translate_batch(build_track_message(event, ORDER)).batch.rows["event_type"]
    assert [get_event_role(event_type, {}) for event_type in event_types] == [role, role]


def test_order_or_refund_without_products_is_one_line_without_an_item():
    rows = translate_batch(
        build_track_message("Order Completed", {"order_id": "o", "total": 30, "revenue": 25}),
        build_track_message("Order Refunded", {"order_id": "o"}),
        build_track_message("Order Refunded", {"order_id": "p", "total": 5}),
    ).batch.rows
    assert rows.select("event_type", "item_id", "value", "order_id").rows() == [
        ("purchase", None, 25.0, "o"),
        ("return", None, None, "o"),
        ("return", None, -5.0, "p"),
    ]


@pytest.mark.parametrize(
    ("event", "properties", "expected"),
    [
        ("Order Completed", ORDER, [ORDER_SCOPE, ORDER_SCOPE]),
        ("Order Completed", {"order_id": 0, "sku": "s", "price": 5}, [ITEM_SCOPE]),
        ("Order Completed", {"orderId": "o", "products": [], "total": 5}, [ITEM_SCOPE]),
        ("Order Completed", ORDER | {"order_id": None}, [None, None]),
        ("Order Completed", ORDER | {"order_id": " "}, [None, None]),
        ("Order Refunded", ORDER, [None, None]),
        ("Checkout Started", ORDER, [None, None]),
    ],
)
def test_only_a_purchase_with_an_order_id_has_a_scope(event, properties, expected):
    rows = translate_batch(build_track_message(event, properties)).batch.rows
    assert rows["scope"].to_list() == expected


PRICED = {"products": [{"sku": "a", "price": 19}, {"sku": "b", "price": 3, "quantity": 2}]}
UNPRICED = {"products": [{"sku": "a"}, {"sku": "b", "quantity": 3}]}
PARTLY_PRICED = {"products": [{"sku": "c", "price": 20}, *UNPRICED["products"]]}


def translate_values(event, properties):
    batch = translate_batch(build_track_message(event, properties)).batch
    assert batch.rejected.is_empty()
    return batch.rows["value"].to_list()


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (PRICED, [19, 6]),
        (PRICED | {"revenue": 25, "total": 30, "tax": 2, "shipping": 3}, [19, 6]),
        (PRICED | {"subtotal": 22.5, "revenue": 25, "discount": 2.5, "total": 27.5}, [17.1, 5.4]),
        (PRICED | {"subtotal": 22.51, "revenue": 25, "discount": 2.5}, [17.11, 5.4]),
        (PRICED | {"subtotal": 25, "revenue": 20}, [19, 6]),
        (PRICED | {"subtotal": 25, "revenue": 22.5, "discount": 2.5}, [17.1, 5.4]),
        (PRICED | {"revenue": 22.5, "discount": 2.5}, [17.1, 5.4]),
        (PRICED | {"revenue": 25, "discount": 2.5}, [19, 6]),
        (PRICED | {"revenue": "20"}, [15.2, 4.8]),
        (PRICED | {"revenue": 0}, [0, 0]),
        (PRICED | {"revenue": 30}, [19, 6]),
        (PRICED | {"revenue": 30, "subtotal": 20}, [15.2, 4.8]),
        (PRICED | {"revenue": 30, "subtotal": 28, "discount": 5}, [15.2, 4.8]),
        (PRICED | {"discount": -5}, [15.2, 4.8]),
        (PRICED | {"discount": 40}, [0, 0]),
        (PRICED | {"discount": "10%", "revenue": "NaN", "subtotal": {}}, [19, 6]),
        ({"products": [{"sku": "a", "price": 0}] * 2, "revenue": 80}, [40, 40]),
        ({"products": [{"sku": "a", "total": 10}], "discount": 1}, [9]),
        (UNPRICED, [None, None]),
        (UNPRICED | {"revenue": 80, "subtotal": 60, "total": 99}, [20, 60]),
        (UNPRICED | {"subtotal": 60, "total": 99, "tax": 9}, [15, 45]),
        (UNPRICED | {"total": 99, "tax": 9, "shipping": 10}, [20, 60]),
        (PARTLY_PRICED, [20, None, None]),
        (PARTLY_PRICED | {"revenue": 80}, [20, 15, 45]),
        (PARTLY_PRICED | {"revenue": 15}, [15, 0, 0]),
        ({"total": 30.3, "tax": 2.1, "shipping": 3, "discount": 1}, [25.2]),
        ({"value": 30, "tax": 2, "shipping": "express"}, [28]),
        ({"total": 2, "shipping": 3}, [0]),
        ({"price": 10, "total": 30}, [30]),
        ({"sku": "a", "price": 10, "quantity": 2, "total": 30}, [20]),
        ({"sku": "a", "price": 10, "quantity": 2, "discount": 5}, [15]),
        ({"sku": "a", "price": 10, "quantity": 2, "revenue": 18}, [18]),
        ({"sku": "a", "total": 30, "tax": 5}, [25]),
    ],
)
def test_order_values_are_net_of_discounts_tax_and_shipping(properties, expected):
    assert translate_values("Order Completed", properties) == expected


@pytest.mark.parametrize("event", ["Order Refunded", "Order Cancelled"])
@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        (PRICED | {"total": 10, "discount": 2.5}, [-19, -6]),
        (PRICED | {"revenue": 30}, [-19, -6]),
        (PRICED | {"revenue": 20}, [-15.2, -4.8]),
        (PRICED | {"revenue": -20}, [-15.2, -4.8]),
        (UNPRICED, [None, None]),
        (UNPRICED | {"total": 40}, [-10, -30]),
        (PARTLY_PRICED | {"total": 60}, [-20, -10, -30]),
        (PARTLY_PRICED | {"total": 15}, [-20, 0, 0]),
        (PARTLY_PRICED | {"revenue": 15}, [-15, 0, 0]),
        ({"total": -30, "tax": -2, "shipping": 3}, [-25]),
        ({"sku": "a", "price": -10, "quantity": 2}, [-20]),
        ({"sku": "a"}, [None]),
        ({}, [None]),
    ],
)
def test_refund_values_are_negative_or_null(event, properties, expected):
    assert translate_values(event, properties) == expected


def test_other_events_are_not_adjusted_to_order_amounts():
    assert translate_values("Checkout Started", PRICED | {"discount": 5}) == [19, 6]
    assert translate_values("Checkout Started", {"total": 30, "tax": 5}) == [30]


@pytest.mark.parametrize("event", ["Order Completed", "Order Refunded"])
@pytest.mark.parametrize(
    "properties",
    [
        UNPRICED | {"revenue": "eighty"},
        PARTLY_PRICED | {"total": "NaN"},
        {"total": "Infinity", "tax": 1},
        {"products": [{"sku": "a", "price": 1e20}], "revenue": 5},
    ],
)
def test_invalid_price_or_needed_amount_rejects_the_message(event, properties):
    batch = translate_batch(build_track_message(event, properties)).batch
    assert (batch.rows.height, batch.rejected["code"].to_list()) == (0, ["bad_number"])


def test_custom_event_keeps_its_name_and_ignores_invalid_properties():
    properties = {"sku": "s", "value": "blue", "price": "free", "category": ["Toys"], "name": {}}
    rows = translate_batch(build_track_message("Colour Picked", properties)).batch.rows
    assert rows.select("event_type", "item_id", "category", "value").rows() == [
        ("Colour Picked", "s", "Toys", None)
    ]


def test_type_defaults_to_the_route_and_timestamp_to_the_time_of_receipt():
    message = {"userId": "u", "event": "x", "messageId": "m"}
    rows = translate_batch(message, default_type="track").batch.rows
    assert rows.select("timestamp", "event_id").rows() == [(RECEIVED_AT, "m:0")]
    assert translate_batch(message).batch.rejected["code"].to_list() == ["unknown_type"]


@pytest.mark.parametrize(
    "placeholder", [None, "null", "Anonymous", -1, 0, "0000-0000", "undefined"]
)
def test_placeholder_ids_are_treated_as_missing(placeholder):
    result = translate_batch(
        build_track_message("x", userId=placeholder, anonymousId="a"),
        build_track_message("x", anonymousId=placeholder),
        build_track_message("x", userId=placeholder),
        {"type": "alias", "previousId": placeholder, "userId": "u"},
    )
    assert result.batch.rows["user_id"].to_list() == ["a", "u"]
    assert result.batch.rejected["position"].to_list() == [2, 3]
    assert (result.links.height, result.identified_user_ids) == (0, ["u"])


@pytest.mark.parametrize(
    ("skew", "age", "is_corrected"),
    [
        (timedelta(seconds=40), timedelta(seconds=5), False),
        (timedelta(hours=3), timedelta(seconds=5), True),
        (timedelta(days=-19_000), timedelta(seconds=5), True),
        (timedelta(hours=3), timedelta(days=30), False),
    ],
)
@pytest.mark.parametrize("key", ["timestamp", "originalTimestamp"])
def test_skew_is_corrected_only_above_the_threshold_and_not_in_backfills(
    key, skew, age, is_corrected
):
    client_time = RECEIVED_AT + skew - age
    message = build_track_message("x", **{key: client_time.isoformat()})
    rows = translate_batch(message, sentAt=(RECEIVED_AT + skew).isoformat()).batch.rows
    assert rows["timestamp"].to_list() == [RECEIVED_AT - age if is_corrected else client_time]


def test_invalid_message_produces_no_rows_and_does_not_affect_others():
    invalid_order = ORDER | {"products": [*ORDER["products"], {"sku": "a\0"}]}
    result = translate_batch(
        build_track_message("Order Completed", invalid_order, anonymousId="a"),
        5,
        build_track_message("x", userId="v"),
    )
    assert result.batch.rejected.select("position", "code").rows() == [
        (0, "bad_text"),
        (1, "wrong_type"),
    ]
    assert result.batch.rows["user_id"].to_list() == result.identified_user_ids == ["v"]
    assert result.items.is_empty()
    assert result.links.is_empty()


def test_later_traits_override_earlier_ones_and_nested_traits_are_flattened():
    result = translate_batch(
        {
            "type": "identify",
            "userId": "u",
            "traits": {"plan": "free", "address": {"city": "Oslo"}},
        },
        {"type": "identify", "userId": "u", "traits": {"plan": "pro", "vip": True, "x": None}},
    )
    assert result.batch.rows.is_empty()
    assert dict(result.traits.drop("user_id").rows()) == {
        "plan": "pro",
        "address.city": "Oslo",
        "vip": "true",
    }


def _generate_overrides(keys):
    return st.dictionaries(st.sampled_from(keys.split()), JSON_VALUES, max_size=2)


@st.composite
def _generate_message(draw):
    product = {"sku": "s"} | draw(_generate_overrides("product_id name category price quantity"))
    order = draw(st.sampled_from([product, {"products": [product]}]))
    order |= draw(_generate_overrides("products order_id currency total"))
    order |= draw(_generate_overrides("revenue subtotal discount tax shipping"))
    event = draw(st.sampled_from(["Order Completed", "Order Refunded"]))
    message_type = draw(st.sampled_from(["track", "page", "identify", "alias"]))
    fields = "type userId anonymousId previousId messageId event timestamp sentAt traits context"
    return build_track_message(event, order, type=message_type) | draw(_generate_overrides(fields))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(_generate_message(), max_size=3), JSON_VALUES)
def test_arbitrary_batch_translates_into_storable_rows(messages, sent_at):
    result = translate_batch(*json.loads(json.dumps(messages)), sentAt=sent_at)
    frames = result.batch.rows, result.items, result.traits, result.links
    assert [frame.schema for frame in frames] == [
        SCOPED_EVENT_SCHEMA,
        ITEM_SCHEMA,
        TRAIT_SCHEMA,
        LINK_SCHEMA,
    ]
    assert result.batch.rejected["position"].is_unique().all()
    assert not result.items["item_id"].has_nulls()
    assert not any(column.has_nulls() for column in (*result.traits, *result.links))
    assert_storable(*frames, result.batch.rejected)
