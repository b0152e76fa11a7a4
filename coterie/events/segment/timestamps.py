"""Timestamps of Segment messages, corrected for client clock skew. All are epoch microseconds."""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Any

from coterie.common.errors import InvalidInputError
from coterie.events.coercion import parse_timestamp

# A smaller difference between `sentAt` and the time of receipt may be queueing delay, not skew.
_SKEW_THRESHOLD = 10 * 60 * 10**6
# A message this much older than `sentAt` is a backfill, whose timestamp did not come from the
# client's clock.
_BACKFILL_AGE = 24 * 3_600 * 10**6


def resolve_timestamp(
    message: Mapping[str, Any], received_at: int, request_sent_at: int | None, timezone: tzinfo
) -> int:
    """Return the skew-corrected event time of `message`, or `received_at` if it has no timestamp.

    `request_sent_at` is the request's `sentAt`, by the client's clock, and takes precedence over
    the message's. Raise InvalidInputError if the timestamp cannot be parsed.
    """
    explicit, original = message.get("timestamp"), message.get("originalTimestamp")
    if explicit is None and original is None:
        return received_at
    try:
        timestamp = parse_timestamp(original if explicit is None else explicit, timezone)
    except InvalidInputError as error:
        raise InvalidInputError(f"timestamp {error}", error.code) from None
    if explicit is not None and (original not in (None, explicit) or "receivedAt" in message):
        return timestamp  # overridden by the sender, or replayed from a service that corrected it
    sent_at = request_sent_at or parse_sent_at(message, timezone)
    if (
        sent_at
        and abs(received_at - sent_at) > _SKEW_THRESHOLD
        and abs(sent_at - timestamp) < _BACKFILL_AGE
    ):
        return received_at - (sent_at - timestamp)
    return timestamp


def parse_sent_at(fields: Mapping[str, Any], timezone: tzinfo) -> int | None:
    """Return `fields["sentAt"]`, or None if it is absent or invalid; it never rejects a message."""
    try:
        return parse_timestamp(fields["sentAt"], timezone) if "sentAt" in fields else None
    except InvalidInputError:
        return None
