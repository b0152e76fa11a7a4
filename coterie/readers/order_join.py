"""Joins a file of orders to a file of their lines."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl

from coterie.common.errors import InvalidInputError, TooLargeError
from coterie.common.limits import MAX_JOINED_ORDERS
from coterie.events.validation import quote_value
from coterie.readers.amount_columns import assign_amount_columns
from coterie.readers.cells import format_cells
from coterie.readers.column_mapping import map_columns
from coterie.readers.format_inference import iter_field_chunks
from coterie.readers.options import ReadOptions
from coterie.readers.order_rows import ORDER_FIELDS
from coterie.readers.raw_table import (
    ERROR_COLUMN,
    LINE_COLUMN,
    MAX_CHUNK_ROWS,
    RawTable,
    spool_chunks,
)
from coterie.readers.vocabulary import normalize_column_name

_KEY = "\0key"


def map_order_lines(table: RawTable, options: ReadOptions) -> dict[str, str] | None:
    """Return the mapping of `table` if it has orders' items but not their users, else None."""
    mapping = _map_own_columns(table, options)
    is_lines = mapping["order_id"] and mapping["item_id"] and not mapping["user_id"]
    return mapping if is_lines else None


def map_orders(table: RawTable, options: ReadOptions) -> dict[str, str] | None:
    """Return the mapping of `table` if it has orders' users and times but no items, else None."""
    mapping = _map_own_columns(table, options)
    own_ids = [column for column in table.columns if normalize_column_name(column) == "id"]
    mapping["id"] = next(iter(own_ids), "")
    has_order_fields = mapping["user_id"] and mapping["timestamp"] and not mapping["item_id"]
    return mapping if has_order_fields and (mapping["order_id"] or mapping["id"]) else None


def join_order_lines(
    orders: RawTable, lines: RawTable, options: ReadOptions, temp_directory: Path
) -> tuple[RawTable, ReadOptions]:
    """Return `lines` with their orders' columns, and the options that map the joined columns.

    An order without lines becomes a last row without an item. The orders are held in memory.
    """
    order_mapping, line_mapping = map_orders(orders, options), map_order_lines(lines, options)
    assert order_mapping
    assert line_mapping
    if orders.row_count > MAX_JOINED_ORDERS:
        raise TooLargeError(
            f"The orders file has over {MAX_JOINED_ORDERS:,} rows. Split both files."
        )
    line_key = line_mapping["order_id"]
    if "value" not in options.mapping:
        assign_amount_columns(lines, line_mapping, set(options.mapping))
    order_mapping["order_total"] = order_mapping["order_total"] or order_mapping["value"]
    names = {column: f"order.{column}" for column in orders.columns}
    order_rows = max(
        (
            _read_orders(orders, order_mapping[key], names)
            for key in ("order_id", "id")
            if order_mapping[key]
        ),
        key=lambda rows: format_cells(lines.sample[line_key]).is_in(rows[_KEY].implode()).sum(),
    )
    if len(repeated := order_rows[_KEY].filter(order_rows[_KEY].is_duplicated())):
        raise InvalidInputError(
            f"The orders file has several rows for the order {quote_value(repeated[0])}, so its "
            "lines cannot be joined to it. Export one row for each order.",
            "bad_file",
        )

    def iter_joined_chunks() -> Iterator[pl.DataFrame]:
        is_joined, last_line = pl.repeat(False, order_rows.height, eager=True), 1
        keys = order_rows[_KEY]
        for chunk in iter_field_chunks(lines, {column: column for column in lines.columns}):
            chunk = chunk.with_columns(format_cells(chunk[line_key]).alias(_KEY))
            is_joined |= keys.is_in(chunk[_KEY].implode())
            last_line = chunk[LINE_COLUMN][-1]
            message = pl.format("the orders file has no valid row for order '{}'", _KEY)
            error = pl.when(~pl.col(_KEY).is_in(keys.implode())).then(message)
            yield (
                chunk.with_columns(pl.col(ERROR_COLUMN).fill_null(error))
                .join(order_rows, on=_KEY, how="left", maintain_order="left")
                .drop(_KEY)
            )
        unjoined = order_rows.filter(~is_joined).rename({_KEY: line_key})
        unjoined = unjoined.with_columns(
            (pl.int_range(pl.len()) + last_line + 1).alias(LINE_COLUMN),
            pl.lit(None, pl.String).alias(ERROR_COLUMN),
        )
        yield from unjoined.iter_slices(MAX_CHUNK_ROWS)

    notes = [*lines.notes, f"lines are joined to their orders by {line_key}"]
    table = spool_chunks(lines.format, iter_joined_chunks(), notes, temp_directory)
    mapping = line_mapping | {
        field: names[order_mapping[field]]
        for field in (*ORDER_FIELDS, "event_type", "order_total", "refunded_amount")
        if order_mapping[field]
    }
    mapping = {
        field: column
        for field, column in mapping.items()
        if column or field in options.mapping or (field == "value" and mapping["order_total"])
    }
    return table, options.model_copy(update={"mapping": mapping})


def _map_own_columns(table: RawTable, options: ReadOptions) -> dict[str, str]:
    """Map `table` with the entries of `options.mapping` that name its columns or no column."""
    names = {"", *map(normalize_column_name, table.columns)}
    mapping = {
        field: column
        for field, column in options.mapping.items()
        if normalize_column_name(column) in names
    }
    return map_columns(table, options.model_copy(update={"mapping": mapping}))


def _read_orders(orders: RawTable, key_column: str, names: dict[str, str]) -> pl.DataFrame:
    chunks = iter_field_chunks(orders, {name: column for column, name in names.items()})
    frames = [
        chunk.select(*names.values(), format_cells(chunk[names[key_column]]).alias(_KEY))
        for chunk in chunks
    ]
    empty = pl.Schema(dict.fromkeys([*names.values(), _KEY], pl.String())).to_frame()
    return pl.concat(frames or [empty], how="vertical_relaxed").drop_nulls(_KEY)
