"""How many stored events have an amount in each currency, without a scan of the events."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from sqlalchemy import BigInteger, cast, delete, func, select

from coterie.db.database import Transaction, is_postgres
from coterie.db.tables import currency_counts
from coterie.events.currencies import AmountCounts

MAX_UNCOMPACTED_ROWS = 500


def count_amounts(rows: Iterable[tuple[Any, Any, Any]]) -> AmountCounts:
    """Count the (currency, event_type, value) `rows` that have a currency and a value."""
    return Counter(
        (currency, name) for currency, name, value in rows if currency and value is not None
    )


def add_counts(tx: Transaction, changes: AmountCounts) -> None:
    """Record that the stored amounts have changed by `changes`, which may be negative."""
    rows = [(*key, count) for key, count in changes.items() if count]
    # This is on the ingestion path, so it bypasses SQLAlchemy's statement compiler.
    sql = "INSERT INTO currency_counts VALUES (?, ?, ?)".replace(
        "?", "%s" if is_postgres(tx) else "?"
    )
    if rows:
        tx.exec_driver_sql(sql, rows if len(rows) > 1 else rows[0])


def read_counts(tx: Transaction) -> AmountCounts:
    keys = currency_counts.c["currency", "event_type"]
    total = cast(func.sum(currency_counts.c.amount_count), BigInteger)
    rows = tx.execute(select(*keys, total.label("total")).group_by(*keys))
    return Counter({(row.currency, row.event_type): row.total for row in rows if row.total})


def compact_counts(tx: Transaction) -> None:
    """Replace the changes by their sums, if there are many. Concurrent writers are not blocked."""
    if (
        tx.execute(select(func.count()).select_from(currency_counts)).scalar_one()
        > MAX_UNCOMPACTED_ROWS
    ):
        totals: AmountCounts = Counter()
        for row in tx.execute(delete(currency_counts).returning(currency_counts)):
            totals[row.currency, row.event_type] += row.amount_count
        add_counts(tx, totals)
