"""The overlay: embeddings of the users who were encoded after the active release was built."""

from collections.abc import Collection

import polars as pl
from sqlalchemy import func, select

from coterie.db import bulk, erasures, shared_state
from coterie.db.database import Transaction
from coterie.db.tables import overlay

_ON_CONFLICT_REPLACE = "DO UPDATE SET " + ", ".join(
    f"{column.name} = excluded.{column.name}" for column in overlay.c if not column.primary_key
)


def upsert_rows(tx: Transaction, rows: pl.DataFrame) -> None:
    """Store `rows` under a new generation, except those of erased users."""
    generation = shared_state.increment_generation(tx)
    erased_ids = erasures.find_erased_ids(tx, rows["user_id"].to_list())
    rows = rows.filter(~pl.col("user_id").is_in(erased_ids)).with_columns(generation=generation)
    bulk.insert_frame(tx, overlay, rows, _ON_CONFLICT_REPLACE)


def read_changed_rows(tx: Transaction, generation: int) -> pl.DataFrame:
    """Return the rows written after `generation`, without the `generation` column."""
    query = select(overlay).where(overlay.c.generation > generation)
    return bulk.read_frame(tx, query).drop("generation")


def count_rows_after_upsert(tx: Transaction, user_ids: Collection[str]) -> int:
    """Return the row count that the overlay would have after upserting `user_ids`."""
    query = select(func.count()).where(~bulk.build_in_condition(tx, overlay.c.user_id, user_ids))
    return len(user_ids) + (tx.scalar(query) or 0)
