"""Reads stored events as frames and snapshots, with aliases resolved to canonical user ids."""

from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import polars as pl

from coterie.db import aliases, currencies, events, facts
from coterie.db.database import Transaction
from coterie.events.currencies import CurrencyConverter, create_converter
from coterie.features.snapshot import Snapshot, build_snapshot, create_categorical_dtype
from coterie.settings import Settings


def read_user_events(
    tx: Transaction,
    user_ids: Collection[str],
    columns: tuple[str, ...] = events.HISTORY_COLUMNS,
    since: datetime | None = None,
) -> pl.DataFrame:
    """Return the events of the canonical `user_ids`, including those sent under their aliases."""
    alias_pairs = aliases.list_aliases_of_users(tx, user_ids)
    rows = events.read_events(tx, {*user_ids, *alias_pairs["alias"]}, columns, since)
    return aliases.replace_aliases(rows, alias_pairs)


def read_currency_converter(tx: Transaction, settings: Settings) -> CurrencyConverter:
    """Return the converter to the currency in which the stored amounts are summed."""
    return create_converter(
        currencies.read_counts(tx), settings.currency, settings.exchange_rates, settings.event_roles
    )


def build_snapshot_with_catalogue(
    tx: Transaction, rows: pl.DataFrame, settings: Settings
) -> Snapshot:
    """Return a snapshot of the events in `rows`, with the catalogue entries of their items."""
    catalogue = facts.read_catalogue_for_events(tx, rows)
    rows = read_currency_converter(tx, settings).convert_values(rows)
    return build_snapshot(rows, catalogue, settings.event_roles, settings.timezone)


def create_event_compactor() -> Callable[[pl.DataFrame], pl.DataFrame]:
    """Return a function that dictionary-encodes a chunk's strings and hashes its order ids.

    Its results share their categorical dtypes, so they can be concatenated for a snapshot, and are
    small enough for all events to fit in memory.
    """
    dtypes = pl.Schema(
        (name, create_categorical_dtype())
        for name in ("user_id", "event_type", "item_id", "category")
    )
    order_hash = pl.when(pl.col("order_id").is_not_null()).then(pl.col("order_id").hash())
    return lambda chunk: (
        chunk.select(events.SNAPSHOT_COLUMNS).cast(dtypes).with_columns(order_id=order_hash)
    )


def read_full_snapshot(tx: Transaction, settings: Settings) -> Snapshot:
    """Return a snapshot of all stored events and the whole catalogue."""
    alias_pairs, catalogue = aliases.list_aliases(tx), facts.read_catalogue(tx)
    compact_events = create_event_compactor()
    converter = read_currency_converter(tx, settings)
    columns = events.SNAPSHOT_COLUMNS if converter.is_identity else events.HISTORY_COLUMNS
    with ThreadPoolExecutor(1) as pool:  # compacts a chunk while the database sends the next
        chunks = pool.map(
            lambda chunk: compact_events(
                converter.convert_values(aliases.replace_aliases(chunk, alias_pairs))
            ),
            events.stream_events(tx, columns),
        )
    return build_snapshot(pl.concat(chunks), catalogue, settings.event_roles, settings.timezone)
