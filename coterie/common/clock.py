"""The current time, and conversion to Unix microseconds, which both databases store identically."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_current_time() -> datetime:
    return datetime.now(UTC)


def convert_to_microseconds(timestamp: datetime) -> int:
    return (timestamp - _EPOCH) // timedelta.resolution


def convert_from_microseconds(microseconds: int) -> datetime:
    return _EPOCH + microseconds * timedelta.resolution
