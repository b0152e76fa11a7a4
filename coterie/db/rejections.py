"""Counts of rejected events by hour, origin and error code, which reveal a broken feed."""

from datetime import timedelta

import polars as pl
from sqlalchemy import delete, select

from coterie.common.clock import get_current_time
from coterie.db import bulk
from coterie.db.database import Transaction
from coterie.db.records import RejectionCount
from coterie.db.tables import rejections

REJECTION_RETENTION = timedelta(days=7)
_ON_CONFLICT_ADD = (
    "DO UPDATE SET count = rejections.count + excluded.count, example = excluded.example"
)


def record_rejections(tx: Transaction, rejected: pl.LazyFrame, origin: str) -> None:
    """Add the `rejected` rows (code, message) to the current hour's counts for `origin`."""
    hour = get_current_time().replace(minute=0, second=0, microsecond=0)
    counts = (
        rejected.group_by("code")
        .agg(count=pl.len(), example=pl.col("message").first())
        .with_columns(hour=hour, origin=pl.lit(origin))
    )
    bulk.insert_frame(tx, rejections, counts.collect(), _ON_CONFLICT_ADD)


def list_recent_rejections(tx: Transaction, limit: int) -> list[RejectionCount]:
    """Return at most `limit` counts, by descending hour and then by descending count."""
    query = select(rejections).order_by(rejections.c.hour.desc(), rejections.c["count"].desc())
    return [RejectionCount(**row) for row in tx.execute(query.limit(limit)).mappings()]


def prune_rejections(tx: Transaction) -> None:
    """Delete the counts that are older than REJECTION_RETENTION."""
    tx.execute(
        delete(rejections).where(rejections.c.hour < get_current_time() - REJECTION_RETENTION)
    )


def delete_rejections(tx: Transaction, origin: str) -> None:
    tx.execute(delete(rejections).where(rejections.c.origin == origin))
