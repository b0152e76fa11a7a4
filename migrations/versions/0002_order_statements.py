"""Order statements, currency counts, and the provenance that an exact undo needs.

Every event keeps its values. Events with an order id get new keys, in which an order's rows are
consecutive. The key and statement formats are repeated here, so that they cannot change later.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import sqlalchemy as sa
from alembic import op
from xxhash import xxh3_64_intdigest

revision = "0002"
down_revision = "0001"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
USERS_PER_RANGE = 2_000
REVENUE_TYPES = (
    "purchase purchased purchases buy bought order ordered orders sale sold paid transaction "
    "payment order_completed completed_order order_placed placed_order ordered_product "
    "checkout_completed product_purchased return returned returns refund refunded cancel cancelled "
    "canceled cancellation chargeback order_refunded order_cancelled order_canceled "
    "product_returned"
)
ROW_FIELDS = (
    "event_type",
    "timestamp",
    "item_id",
    "category",
    "value",
    "quantity",
    "currency",
    "order_id",
    "event_id",
)


def upgrade() -> None:
    op.add_column("events", sa.Column("scope", sa.SmallInteger()))
    op.add_column("users", sa.Column("imports", sa.Text()))
    op.add_column("aliases", sa.Column("claimed_person", ID))
    op.add_column("aliases", sa.Column("imports", sa.Text()))
    op.add_column(
        "imports", sa.Column("reader_version", sa.Integer(), nullable=False, server_default="0")
    )
    op.add_column("imports", sa.Column("repeat_of", sa.Integer()))
    op.add_column("imports", sa.Column("job_id", sa.Integer()))
    for name in ("updated", "guests"):
        op.add_column(
            "imports", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0")
        )
    op.add_column("imports", sa.Column("undone_epoch", sa.BigInteger()))
    op.create_table(
        "order_statements",
        sa.Column("user_id", ID, nullable=False),
        sa.Column("key", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("imports", sa.Text(), nullable=False),
        sa.Column("timestamp", sa.BigInteger(), nullable=False),
        sa.Column("statements", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("user_id", "key"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "currency_counts",
        sa.Column("currency", sa.Text(), nullable=False),
        sa.Column("event_type", sa.Text(), nullable=False),
        sa.Column("amount_count", sa.BigInteger(), nullable=False),
    )
    op.execute(
        "INSERT INTO currency_counts SELECT currency, event_type, count(*) FROM events"
        " WHERE currency IS NOT NULL AND value IS NOT NULL GROUP BY currency, event_type"
    )
    for id_range in _iter_id_ranges():
        _record_importers(id_range)
        _rekey_orders(id_range)


def _execute(sql: str, parameters: Any) -> Any:
    return op.get_bind().execute(sa.text(sql), parameters)


def _iter_id_ranges() -> Iterator[dict[str, str]]:
    query = "SELECT user_id FROM users WHERE user_id > :last ORDER BY user_id LIMIT :limit"
    last_id = ""
    while ids := _execute(query, {"last": last_id, "limit": USERS_PER_RANGE}).scalars().all():
        yield {"first": ids[0], "last": (last_id := ids[-1])}


def _record_importers(id_range: dict[str, str]) -> None:
    """Fill `users.imports` for the users who have data from imports and none from the API."""
    rows = _execute(
        "SELECT user_id, imports FROM events WHERE user_id >= :first AND user_id <= :last UNION"
        " SELECT subject, CAST(NULLIF(source, 0) AS TEXT) FROM user_facts"
        " WHERE subject >= :first AND subject <= :last UNION"
        " SELECT person, NULL FROM aliases WHERE person >= :first AND person <= :last ORDER BY 1",
        id_range,
    )
    updates = []
    for user_id, group in groupby(rows.all(), lambda row: row[0]):
        tags = [tag for _, tag in group]
        if None not in tags:
            updates.append({"user_id": user_id, "imports": _format_tags(tags)})
    if updates:
        _execute("UPDATE users SET imports = :imports WHERE user_id = :user_id", updates)


def _rekey_orders(id_range: dict[str, str]) -> None:
    condition = "user_id >= :first AND user_id <= :last AND order_id IS NOT NULL"
    names = ("user_id", "received_at", "imports", *ROW_FIELDS)
    columns = ", ".join(f'"{name}"' for name in names)
    orders: dict[tuple[str, int], list[Any]] = {}
    suffixes: dict[str, str] = {}
    for row in _execute(f"SELECT {columns} FROM events WHERE {condition}", id_range).all():
        user_id, event_type, order_id = row[0], row[3], row[10]
        if event_type not in suffixes:
            word = re.sub(r"[\s_-]+", "_", event_type.strip().casefold())
            suffixes[event_type] = (
                "" if word in REVENUE_TYPES.split() else f"\0{event_type.lower()}"
            )
        key = xxh3_64_intdigest(f"order\0{order_id}{suffixes[event_type]}".encode()) >> 2
        orders.setdefault((user_id, key), []).append(row)

    events, statements = [], []
    for (user_id, key), rows in sorted(orders.items()):
        rows.sort(key=lambda row: -row[4])
        # Undo deletes an order without statements as a whole, so its rows need the same imports.
        is_mixed = len({row[2] for row in rows}) > 1
        if is_mixed:
            statements.append(_build_statements(user_id, key, rows))
        events += [
            (key + index, user_id, row[1], "," if is_mixed else row[2], *row[3:])
            for index, row in enumerate(rows)
        ]
    if events:
        _execute(f"DELETE FROM events WHERE {condition}", id_range)
        _insert_events(f'"key", {columns}', events)
    if statements:
        _execute(
            "INSERT INTO order_statements"
            " VALUES (:user_id, :key, :imports, :timestamp, :statements)",
            statements,
        )


def _insert_events(columns: str, rows: list[tuple[Any, ...]]) -> None:
    cursor: Any = op.get_bind().connection.cursor()
    if op.get_bind().dialect.name == "postgresql":
        with cursor.copy(f"COPY events ({columns}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
    else:
        placeholders = ", ".join("?" * len(rows[0]))
        cursor.executemany(f"INSERT INTO events ({columns}) VALUES ({placeholders})", rows)


def _build_statements(user_id: str, key: int, rows: Sequence[Any]) -> dict[str, Any]:
    """Return one statement for each import, and one for each request."""
    groups: dict[tuple[int, int], list[Any]] = {}
    for row in rows:
        for source_id in _parse_tag(row.imports or "") or [0]:
            groups.setdefault((source_id, 0 if source_id else row.received_at), []).append(row)
    statements = [
        [
            [source_id] if source_id else [],
            group[0].received_at,
            [[*row[3:], None] for row in group],
        ]
        for (source_id, _), group in groups.items()
    ]
    return {
        "user_id": user_id,
        "key": key,
        "imports": _format_tags([row.imports for row in rows if row.imports]),
        "timestamp": rows[-1].timestamp,
        "statements": json.dumps(statements),
    }


def _parse_tag(tag: str) -> list[int]:
    return [int(part) for part in tag.split(",") if part]


def _format_tags(tags: list[str]) -> str:
    return "".join(f",{i}" for i in sorted({i for tag in tags for i in _parse_tag(tag)})) + ","
