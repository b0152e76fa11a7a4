"""Event counts, recent rejections and recent imports."""

from datetime import date

from pydantic import BaseModel

from coterie.context import AppContext
from coterie.db import events, imports, rejections, users
from coterie.db.records import ImportRecord, RejectionCount

MAX_LISTED_ROWS = 50


class DailyEventCount(BaseModel):
    day: date
    event_type: str
    count: int


class EventCounts(BaseModel):
    user_count: int
    event_count: int
    days: list[DailyEventCount]


class IngestionHistory(BaseModel):
    rejections: list[RejectionCount]
    imports: list[ImportRecord]


class DataSummary(IngestionHistory, EventCounts):
    """Event counts by day and type, with the most recent rejections and imports."""


def get_data_summary(context: AppContext) -> DataSummary:
    return DataSummary(**dict(count_events(context)), **dict(get_ingestion_history(context)))


def count_events(context: AppContext) -> EventCounts:
    """Return the user count, and event counts by UTC day and type. This scans all events."""
    with context.database.begin_read() as tx:
        daily_counts = events.count_events_by_day(tx)
        return EventCounts(
            user_count=users.count_users(tx),
            event_count=int(daily_counts["count"].sum()),
            days=daily_counts.to_dicts(),
        )


def get_ingestion_history(context: AppContext) -> IngestionHistory:
    """Return the latest MAX_LISTED_ROWS rejection counts and imports."""
    with context.database.begin_read() as tx:
        return IngestionHistory(
            rejections=rejections.list_recent_rejections(tx, MAX_LISTED_ROWS),
            imports=imports.list_recent_imports(tx, MAX_LISTED_ROWS),
        )


def get_import(context: AppContext, import_id: int) -> ImportRecord:
    """Raise NotFoundError if no import has `import_id`."""
    with context.database.begin_read() as tx:
        return imports.get_import(tx, import_id)
