"""OpenAPI definitions that FastAPI cannot derive: required roles, and bodies read by handlers.

Event routes take no pydantic body, because each event is validated and rejected individually.
"""

from typing import Any

EVENT_EXAMPLE = {
    "user_id": "007",
    "event_type": "purchase",
    "timestamp": "2026-03-01T09:30:00Z",
    "item_id": "sku-1",
    "category": "Coffee",
    "value": 12.5,
    "quantity": 2,
    "order_id": "A-1001",
}
_STRING, _NUMBER = {"type": "string"}, {"type": "number"}
_EVENT_SCHEMA = {
    "type": "object",
    "required": ["user_id", "event_type", "timestamp"],
    "properties": {
        **dict.fromkeys(
            ("user_id", "item_id", "category", "currency", "order_id", "event_id"), _STRING
        ),
        "event_type": _STRING | {"description": "Free text: view, cart, purchase, return..."},
        "timestamp": _STRING | {"format": "date-time"},
        "value": _NUMBER | {"description": "The total of the order line."},
        "quantity": _NUMBER,
    },
}
_SEGMENT_MESSAGE_EXAMPLE = {
    "type": "track",
    "userId": "007",
    "messageId": "m-1",
    "event": "Product Viewed",
    "properties": {"product_id": "sku-1", "name": "House blend", "category": "Coffee"},
}


def describe_required_role(role: str) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that requires a key with `role`."""
    return {"security": [{"key": []}], "x-key": role}


def _describe_body(
    schema: dict[str, Any], example: object, media_type: str = "application/json"
) -> dict[str, Any]:
    content = {media_type: {"schema": schema, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def _describe_list_body(field: str, item_schema: dict[str, Any], example: object) -> dict[str, Any]:
    """Describe a JSON object whose `field` is an array. `example` is one item of that array."""
    properties = {field: {"type": "array", "items": item_schema}}
    return _describe_body(
        {"type": "object", "required": [field], "properties": properties}, {field: [example]}
    )


EVENTS_BODY = _describe_list_body("events", _EVENT_SCHEMA, EVENT_EXAMPLE)
SEGMENT_BATCH_BODY = _describe_list_body("batch", {"type": "object"}, _SEGMENT_MESSAGE_EXAMPLE)
SEGMENT_MESSAGE_BODY = _describe_body({"type": "object"}, _SEGMENT_MESSAGE_EXAMPLE)
FILE_BODY = _describe_body(
    {"type": "string", "format": "binary"},
    "user_id,item_id,timestamp\n007,sku-1,2026-03-01\n",
    "application/octet-stream",
)
