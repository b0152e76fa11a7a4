"""Deletes the events and order statements that are older than the retention period."""

from dataclasses import replace
from datetime import timedelta

from coterie.common.clock import convert_to_microseconds, get_current_time
from coterie.context import AppContext
from coterie.db import events, orders, shared_state, users
from coterie.events.roles import create_order_role_lookup
from coterie.events.statements import Statement
from coterie.ingestion import ledger


def expire_events(context: AppContext) -> int:
    """Apply the setting `retention_days`, and return the number of deleted events."""
    if context.settings.retention_days is None:
        return 0
    cut_off = get_current_time() - timedelta(days=context.settings.retention_days)
    first_timestamp = convert_to_microseconds(cut_off)
    get_role = create_order_role_lookup(context.settings.event_roles)

    def drop_expired_rows(statements: list[Statement]) -> list[Statement]:
        trimmed = (
            replace(
                statement,
                rows=tuple(row for row in statement.rows if row.timestamp >= first_timestamp),
            )
            for statement in statements
        )
        return [statement for statement in trimmed if statement.rows]

    expired_count = 0
    for id_range in users.iter_id_ranges(context.database):
        with context.database.begin_write() as tx:
            shared_state.acquire_data_lock(tx, exclusive=True)
            keys = orders.list_expired_orders(tx, id_range, cut_off)
            changes = ledger.revise_orders(tx, keys, get_role, drop_expired_rows)
            users.mark_users(tx, changes.user_ids)
            expired_count += changes.removed + events.delete_expired_events(tx, id_range, cut_off)
    return expired_count
