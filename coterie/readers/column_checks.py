"""Checks that stop an import whose event types, values or statuses would be lost."""

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.events.roles import get_event_role
from coterie.events.validation import quote_value
from coterie.readers.column_mapping import (
    format_map_option,
)
from coterie.readers.fields import has_content
from coterie.readers.options import ReadOptions
from coterie.readers.order_rows import classify_statuses
from coterie.readers.raw_table import RawTable
from coterie.readers.vocabulary import get_concepts

_MONEY_PATTERN = r"\p{Sc}|^-?\d[\d,. ]*[.,]\d\d$"
_MONEY_CONCEPTS = {"value", "amount", "revenue", "spent", "total", "subtotal", "price", "cost"}
_MONEY_QUALIFIERS = {"order", "invoice", "transaction", "purchase", "item", "line", "payment"}
_BROWSING_PATTERN = r"view|click|cart|^(?:pv|fav\w*|wishlist|impression|search|refund|return)$"
_MAX_EXAMPLES = 5


def check_event_types(table: RawTable, mapping: dict[str, str]) -> None:
    """Raise if a vaguely named type column would leave a file's amounts out of revenue."""
    column = mapping["event_type"]
    if not column or "event" in get_concepts(column) or not has_amounts(mapping):
        return
    types = list_values(table, column)
    # A type such as "Website Payment" sounds like a sale, but has no such role.
    unknown = types.filter(~types.str.to_lowercase().str.contains(_BROWSING_PATTERN))
    if types.is_empty():
        mapping["event_type"] = ""
    elif len(unknown) and not any(map(is_purchase, types)):
        raise InvalidInputError(
            f"The column {quote_value(column)} has values such as {format_examples(unknown)}. "
            "As event types, none of them would count as revenue unless the event_roles setting "
            "lists it. Read every row as a purchase with --map event_type=, or keep the types "
            f"with {format_map_option('event_type', column)}.",
            "bad_columns",
        )


def check_unused_columns(
    table: RawTable, mapping: dict[str, str], options: ReadOptions, settled: set[str]
) -> None:
    """Raise if the event type, value or status has no column, but an unused one looks like it."""
    if mapping["event_type"]:
        has_purchases = any(map(is_purchase, list_values(table, mapping["event_type"])))
    else:
        has_purchases = is_purchase(options.event_type or "purchase")
    is_missing = {
        "event_type": not (mapping["event_type"] or options.event_type),
        "value": has_purchases and not has_amounts(mapping),
        "status": has_purchases and not (mapping["status"] or mapping["payment_status"]),
    }
    for name in (name for name in is_missing if is_missing[name] and name not in settled):
        for column in table.columns:
            if column not in mapping.values() and _resembles_field(table.sample[column], name):
                raise InvalidInputError(
                    f"No column was recognised as {name}, but the unused column "
                    f"{quote_value(column)} looks like it, with values such as "
                    f"{format_examples(list_values(table, column))}. Use it with "
                    f"{format_map_option(name, column)}, or import without it with --map {name}=.",
                    "bad_columns",
                )
    if is_missing["event_type"] and "event_type" not in settled:
        _check_prices_are_paid(table, mapping)


def _check_prices_are_paid(table: RawTable, mapping: dict[str, str]) -> None:
    """Raise if only a price suggests purchases, in a file that looks like a log of page views."""
    has_sales = any(map(mapping.get, ("order_id", "quantity", "value", "status")))
    is_action_time = get_concepts(mapping["timestamp"]) & {"view", *_MONEY_QUALIFIERS}
    columns = [column for column in table.columns if "session" in get_concepts(column)]
    if mapping["unit_price"] and columns and not (has_sales or is_action_time):
        raise InvalidInputError(
            f"The file has prices but no event type, order or quantity, and its column "
            f"{quote_value(columns[0])} suggests views. Say what its rows are with "
            "--event-type view or --event-type purchase.",
            "bad_columns",
        )


def _resembles_field(cells: pl.Series, name: str) -> bool:
    texts, concepts = cells.drop_nulls().str.to_lowercase(), get_concepts(cells.name)
    if name == "value":
        is_money = (
            concepts <= _MONEY_QUALIFIERS
            and texts.str.contains(_MONEY_PATTERN).any()
            and not texts.str.contains(r"\.\d{4}").any()
        )
        return bool(concepts & _MONEY_CONCEPTS or is_money) and has_content(cells, "number")
    if texts.n_unique() > 30 or texts.str.contains("[/@]").any():  # free text, or a URL
        return False
    if name == "status":
        outcomes = classify_statuses(texts)
        return (
            has_content(cells, "status")
            and not has_content(cells, "flag")
            and not concepts & {"customer", "user", "visitor", "personal", "subscription"}
            and outcomes.is_not_null().any()
            and not texts.str.contains("^returning").any()
        )
    # A traffic source such as "search" or a channel such as "mail order" is no evidence.
    is_action = texts.str.contains("view|click|cart|^pv$|^(?:refund|return|purchase|buy)$")
    return has_content(cells, "event_type") and is_action.any()


def has_amounts(mapping: dict[str, str]) -> bool:
    return any(map(mapping.get, ("value", "unit_price", "order_total")))


def is_purchase(event_type: str) -> bool:
    return get_event_role(event_type, {}) == "purchase"


def list_values(table: RawTable, column: str) -> pl.Series:
    return table.sample[column].drop_nulls().unique(maintain_order=True)


def format_examples(values: pl.Series) -> str:
    return ", ".join(map(quote_value, values.head(_MAX_EXAMPLES)))
