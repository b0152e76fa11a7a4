"""Converts between keyed event frames and the statements of `coterie.events.statements`."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from coterie.events.orders import derive_rows
from coterie.events.statements import OrderRow, RoleLookup, identify_message, split_statements

ORDER_COLUMNS = ["user_id", "order_key"]


def find_complex_orders(
    keyed: pl.DataFrame, get_role: RoleLookup, *, is_imported: bool
) -> list[tuple[str, int]]:
    """Return the (user_id, order_key) of the orders whose rows may change when they are derived.

    These have both a refund and another row, or several Segment messages. The rows of any other
    new order can be stored as they are.
    """
    if len(keyed) < 2 or keyed["order_id"].null_count() == len(keyed):
        return []
    event_types = keyed["event_type"].to_list()
    refund_types = {name for name in set(event_types) if get_role(name) == "return"}
    has_messages = not is_imported and keyed["scope"].null_count() < len(keyed)
    if not refund_types and not has_messages:
        return []
    # Consecutive keys are rows of one order. Each is compared with the row before it.
    rows = (np.flatnonzero(np.diff(keyed["key"].to_numpy()) == 1) + 1).tolist()
    parts: list[object] = [name in refund_types for name in event_types]
    if has_messages:
        columns = (
            keyed[name].to_physical().to_list() for name in ("scope", "event_id", "timestamp")
        )
        parts = list(zip(parts, map(identify_message, *columns), strict=True))
    rows = [row for row in rows if parts[row] != parts[row - 1]]
    return keyed[ORDER_COLUMNS][rows].drop_nulls().unique().rows() if rows else []


def build_order_frame(orders: list[tuple[str, int]]) -> pl.DataFrame:
    return pl.DataFrame(orders, {"user_id": pl.String, "order_key": pl.Int64}, orient="row")


def iter_order_rows(keyed: pl.DataFrame) -> Iterator[OrderRow]:
    columns = keyed.select(pl.col(OrderRow._fields).to_physical())
    return map(OrderRow._make, columns.iter_rows())


def group_order_rows(keyed: pl.DataFrame) -> dict[tuple[str, int], list[OrderRow]]:
    """Return the rows of each (user_id, order_key) in `keyed`."""
    groups: dict[tuple[str, int], list[OrderRow]] = {}
    for order, row in zip(keyed[ORDER_COLUMNS].iter_rows(), iter_order_rows(keyed), strict=True):
        groups.setdefault(order, []).append(row)
    return groups


def derive_file_events(keyed: pl.DataFrame, get_role: RoleLookup) -> pl.DataFrame:
    """Return the events that importing `keyed` into an empty database would store, without keys."""
    orders = build_order_frame(find_complex_orders(keyed, get_role, is_imported=True))
    groups = group_order_rows(
        keyed.join(orders, on=ORDER_COLUMNS, how="semi", maintain_order="left")
    )
    derived = [
        (user_id, *row)
        for (user_id, _), rows in groups.items()
        for _, row in derive_rows(split_statements(user_id, (1,), 0, rows), {}, get_role)
    ]
    unchanged = keyed.join(orders, on=ORDER_COLUMNS, how="anti").select(
        "user_id", *OrderRow._fields
    )
    physical_schema = unchanged.clear().select(pl.all().to_physical()).schema
    derived_frame = pl.DataFrame(derived, physical_schema, orient="row").cast(unchanged.schema)
    return pl.concat([unchanged, derived_frame])
