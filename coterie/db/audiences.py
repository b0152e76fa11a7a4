"""Frozen audiences and their members."""

from collections.abc import Collection
from typing import Any

import polars as pl
from sqlalchemy import Integer, cast, delete, exists, func, select
from sqlalchemy.exc import IntegrityError

from coterie.common.clock import get_current_time
from coterie.common.errors import ConflictError
from coterie.db import aliases, bulk, erasures, shared_state
from coterie.db.database import Transaction, read_record
from coterie.db.records import Audience
from coterie.db.tables import audience_members, audiences

_SELECT_WITH_COUNTS = (
    select(
        audiences.c.id,
        audiences.c.name,
        audiences.c.definition,
        audiences.c.release_id.label("release"),
        audiences.c.frozen_at,
        func.count(audience_members.c.user_id).label("size"),
        func.count(audience_members.c.user_id)
        .filter(audience_members.c.held_out)
        .label("held_out"),
    )
    .outerjoin(audience_members, audience_members.c.audience_id == audiences.c.id)
    .group_by(audiences.c.id)
)


def insert_audience(
    tx: Transaction, name: str, definition: dict[str, Any], release_id: int, members: pl.DataFrame
) -> Audience:
    """Store an audience with its `members` (user_id, score, held_out), except erased users.

    Raises ConflictError if another audience has `name`.
    """
    shared_state.acquire_data_lock(tx, exclusive=False)
    statement = audiences.insert().values(
        name=name, definition=definition, release_id=release_id, frozen_at=get_current_time()
    )
    try:
        audience_id = tx.execute(statement.returning(audiences.c.id)).scalar_one()
    except IntegrityError:
        raise ConflictError("an audience with that name already exists", "name_taken") from None
    erased_ids = erasures.find_erased_ids(tx, members["user_id"].to_list())
    members = members.filter(~pl.col("user_id").is_in(erased_ids))
    bulk.insert_frame(tx, audience_members, members.with_columns(audience_id=audience_id))
    return get_audience(tx, audience_id)


def get_audience(tx: Transaction, audience_id: int) -> Audience:
    """Return the audience, or raise NotFoundError."""
    query = _SELECT_WITH_COUNTS.where(audiences.c.id == audience_id)
    return read_record(tx, Audience, query, f"audience {audience_id}", "unknown_audience")


def list_audiences(tx: Transaction) -> list[Audience]:
    """Return all audiences, newest first."""
    query = _SELECT_WITH_COUNTS.order_by(audiences.c.id.desc())
    return [Audience(**row) for row in tx.execute(query).mappings()]


def delete_audience(tx: Transaction, audience_id: int) -> None:
    """Delete the audience and its members, or raise NotFoundError."""
    get_audience(tx, audience_id)
    tx.execute(delete(audience_members).where(audience_members.c.audience_id == audience_id))
    tx.execute(delete(audiences).where(audiences.c.id == audience_id))


def read_members(tx: Transaction, audience_id: int) -> pl.DataFrame:
    """Return (user_id, score, held_out) rows by descending score, or raise NotFoundError.

    Members that were merged after the audience was frozen appear once, under the canonical id.
    """
    get_audience(tx, audience_id)
    query = select(
        audience_members.c.user_id,
        audience_members.c.score,
        cast(audience_members.c.held_out, Integer).label("held_out"),
    )
    members = bulk.read_frame(tx, query.where(audience_members.c.audience_id == audience_id))
    return (
        aliases.replace_aliases(members, aliases.list_aliases(tx))
        .group_by("user_id")
        .agg(pl.max("score"), pl.min("held_out").cast(pl.Boolean))
        .sort("score", "user_id", descending=[True, False])
    )


def list_audience_names_of_users(tx: Transaction, user_ids: Collection[str]) -> list[str]:
    """Return the names of the audiences that contain any of `user_ids`, oldest first."""
    has_member = exists().where(
        audience_members.c.audience_id == audiences.c.id,
        bulk.build_in_condition(tx, audience_members.c.user_id, user_ids),
    )
    return list(tx.scalars(select(audiences.c.name).where(has_member).order_by(audiences.c.id)))
