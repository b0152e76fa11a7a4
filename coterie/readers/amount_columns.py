"""Tells a column of line values from one of unit prices and one of order totals."""

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.events.validation import quote_value
from coterie.readers.column_mapping import (
    format_map_option,
    rank_candidates,
)
from coterie.readers.identities import is_placeholder
from coterie.readers.raw_table import RawTable
from coterie.readers.vocabulary import get_concepts

_MIN_REPEATED_ORDERS = 3  # fewer orders may have equal line values by chance


def assign_amount_columns(table: RawTable, mapping: dict[str, str], settled: set[str]) -> None:
    """Set `value` in `mapping` to a column of line values, and `order_total` to one of totals."""
    column, price = mapping["value"], mapping["unit_price"]
    if price and get_concepts(column) == {"amount"} and not mapping["quantity"]:
        raise InvalidInputError(
            f"The file has the price column {quote_value(price)}, so the column "
            f"{quote_value(column)} may be a value or a quantity. Say which with "
            f"{format_map_option('value', column)} or {format_map_option('quantity', column)}.",
            "bad_columns",
        )
    if price and not column and "unit_price" not in settled and _is_line_total(table, mapping):
        mapping["value"], mapping["unit_price"] = price, ""
    if not column or not _is_order_total(table, mapping, column):
        return
    others = (
        candidate.column
        for candidate in rank_candidates(table, "events", "value", mapping.values())
        if not candidate.is_contradicted and not price
    )
    mapping["value"] = next(
        (other for other in others if not _is_order_total(table, mapping, other)), ""
    )
    needs_total = table.line_prefix or not (price or mapping["value"])
    if needs_total and "order_total" not in settled:
        mapping["order_total"] = column


def _is_order_total(table: RawTable, mapping: dict[str, str], column: str) -> bool:
    """Return whether `column` holds the whole order's amount on the lines of an order."""
    if table.line_prefix:
        return not column.startswith(table.line_prefix)
    concepts, item = get_concepts(column), mapping["item_id"] or mapping["category"]
    if not mapping["order_id"] or concepts == {"value"} or concepts & {"line", "item", "sku"}:
        return False
    is_named_total = bool(concepts & {"order", "invoice", "grand"})
    is_priced_total = bool(mapping["unit_price"]) and (
        is_named_total or ("total" in concepts and bool(mapping["quantity"]))
    )
    if not (item or is_named_total or is_priced_total):
        return False
    rows = table.sample.select(order=mapping["order_id"], item=item or pl.lit(""), value=column)
    orders = (
        rows.filter(~is_placeholder(rows["order"]))
        .group_by("order")
        .agg(
            pl.col("value").drop_nulls().unique(),
            is_repeated=pl.col("value").count() > 1,
            line_count=pl.col("item").n_unique() if item else pl.len(),
        )
        .filter(pl.col("line_count") > 1)
    )
    if (orders["value"].list.len() > 1).any():
        return False
    if is_priced_total:
        return True
    if is_named_total:
        return bool(item) or not orders.is_empty()
    repeated = orders.filter("is_repeated")
    if repeated.is_empty() or rows["value"].n_unique() == 1:
        return False
    # If each item always has the same amount, that may simply be its price.
    varies_by_order = not item or rows["item"].n_unique() < rows["item", "value"].n_unique()
    if mapping["unit_price"] or (
        varies_by_order and repeated["value"].n_unique() >= _MIN_REPEATED_ORDERS
    ):
        return True
    raise InvalidInputError(
        f"The column {quote_value(column)} has the same amount on every line of order "
        f"{quote_value(repeated['order'].min())}, so it may be the order's total or each line's "
        f"value. Say which with {format_map_option('order_total', column)} or "
        f"{format_map_option('value', column)}.",
        "bad_columns",
    )


def _is_line_total(table: RawTable, mapping: dict[str, str]) -> bool:
    """Return whether the price of most items is proportional to the quantity of the line."""
    item = mapping["item_id"] or mapping["category"]
    if not (item and mapping["quantity"]):
        return False
    price, quantity = (
        pl.col(mapping[name]).cast(pl.Float64, strict=False) for name in ("unit_price", "quantity")
    )
    items = (
        table.sample.select(item=item, price=price, quantity=quantity)
        .filter(pl.col("price") > 0, pl.col("quantity") > 0)
        .group_by("item")
        .agg(
            pl.col("quantity").n_unique(),
            unit_price=(pl.col("price") / pl.col("quantity")).round(2).n_unique(),
        )
        .filter(pl.col("quantity") > 1)
    )
    return items.height > 1 and 2 * (items["unit_price"] == 1).sum() > items.height
