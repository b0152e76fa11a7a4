"""Events grouped by user, with strings replaced by row indices: the input of every later stage."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from coterie.common.types import BoolArray, IntArray
from coterie.events.roles import EventRole, get_event_role

MISSING_INDEX = -1  # the index of an item, category or token that is absent
SECONDS_PER_DAY = 86_400
SORT_CHUNK_USERS = 100_000


@dataclass(frozen=True)
class IndexedEvents:
    """Events sorted by user and then by time: the base of `Snapshot` and `Histories`.

    events: user (a row of `users`), type (a row of `types`) and the columns of the subclass
    users:  user_id
    types:  event_type, role
    """

    events: pl.DataFrame
    users: pl.DataFrame
    types: pl.DataFrame

    @property
    def user_count(self) -> int:
        return len(self.users)

    @property
    def user_index(self) -> IntArray:
        """Each event's row in `users`, ascending: [events]."""
        return self.events["user"].to_numpy()

    @property
    def type_index(self) -> IntArray:
        """Each event's row in `types`: [events]."""
        return self.events["type"].to_numpy()

    @cached_property
    def event_counts(self) -> IntArray:
        """The number of events of each user: [users]."""
        return np.bincount(self.user_index, minlength=self.user_count)

    @cached_property
    def user_offsets(self) -> IntArray:
        """User u has the events `user_offsets[u]:user_offsets[u + 1]`: [users + 1]."""
        return np.concatenate([[0], np.cumsum(self.event_counts)])

    def has_role(self, role: EventRole) -> pl.Expr:
        """Return an expression on `events` that is true where the event's type has `role`."""
        return pl.col("type").is_in((self.types["role"] == role).arg_true().to_list())

    def get_role_mask(self, role: EventRole) -> BoolArray:
        """Return the values of `has_role(role)`: [events]."""
        return self.events.select(self.has_role(role)).to_series().to_numpy()

    def filter_events(self, mask: BoolArray) -> Self:
        """Keep the events where `mask` [events] is true. Users left without events remain."""
        return replace(self, events=self.events.filter(mask).rechunk())

    def keep_latest_events(self, limit: int) -> Self:
        """Keep at most the last `limit` events of each user."""
        if self.event_counts.max(initial=0) <= limit:
            return self
        first_kept_rows = self.user_offsets[1:] - limit
        return self.filter_events(np.arange(len(self.events)) >= first_kept_rows[self.user_index])

    def select_users(self, rows: IntArray) -> Self:
        """Keep the users at `rows` and their events. The user at `rows[i]` gets the index i."""
        counts = self.event_counts[rows]
        shifts = (self.user_offsets[rows] - (np.cumsum(counts) - counts)).astype(np.int32)
        user_index = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        events = self.events[np.arange(len(user_index), dtype=np.int32) + shifts[user_index]]
        return replace(self, events=events.with_columns(user=user_index), users=self.users[rows])


@dataclass(frozen=True)
class Snapshot(IndexedEvents):
    """Five tables, each sorted by its first column. `events` refers to the others by row index.

    events:     user, time (Unix seconds), item, category (either may be MISSING_INDEX), type,
                hour (local), value (may be null), order (equal for the lines of one user's order)
    users:      user_id; each user has at least one event
    types:      event_type, role; events whose role is `ignore` are excluded
    items:      item_id, title, category (a row of `categories`); an item may have no event
    categories: category
    """

    items: pl.DataFrame
    categories: pl.DataFrame

    @cached_property
    def period(self) -> tuple[int, int]:
        """The times of the first and last event, excluding outliers from incorrect clocks."""
        times = self.events["time"].to_numpy()
        lower, upper = np.quantile(times[:: len(times) // 100_000 + 1], [0.01, 0.99])
        margin = max((upper - lower) / 2, SECONDS_PER_DAY)
        inliers = times[(times >= lower - margin) & (times <= upper + margin)]
        return int(inliers.min()), int(inliers.max())

    def build_net_value_expression(self) -> pl.Expr:
        """Return each event's contribution to revenue. A return subtracts, whatever its sign."""
        value = pl.col("value").fill_null(0)
        refund = pl.when(self.has_role("return")).then(-value.abs()).otherwise(0)
        return pl.when(self.has_role("purchase")).then(value).otherwise(refund)

    def slice_users(self, start: int, end: int) -> Self:
        """Return `select_users` of the rows `start:end`, without copying their events."""
        events = self.events[int(self.user_offsets[start]) : int(self.user_offsets[end])]
        return replace(
            self, events=events.with_columns(pl.col("user") - start), users=self.users[start:end]
        )

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        for field in fields(self):
            getattr(self, field.name).write_ipc(directory / f"{field.name}.arrow")

    @classmethod
    def load(cls, directory: Path) -> Self:
        return cls(*(pl.read_ipc(directory / f"{field.name}.arrow") for field in fields(cls)))


def build_snapshot(
    events: pl.DataFrame,
    catalogue: pl.DataFrame | None = None,
    roles: Mapping[str, EventRole] | None = None,
    timezone: str = "UTC",
) -> Snapshot:
    """Dictionary-encode and sort `events`. The result does not depend on the order of the rows.

    `events` has the columns of EVENT_SCHEMA, whose strings may be categorical, and `catalogue`
    those of ITEM_SCHEMA. `roles` overrides the default role of an event type, and `timezone`
    determines the column `hour`.
    """
    if catalogue is None:
        catalogue = events.select("item_id", "category", title=None).clear().cast(pl.String)
    type_names, type_index = _encode_dictionary(events["event_type"])
    type_roles = pl.Series(
        "role", [get_event_role(name, roles or {}) for name in type_names], pl.String
    )
    if "ignore" in type_roles:
        events = events.filter((type_roles != "ignore").gather(type_index))
        return build_snapshot(events, catalogue, roles, timezone)

    user_ids, user_index = _encode_dictionary(events["user_id"])
    item_ids, item_index = _encode_dictionary(events["item_id"], catalogue["item_id"])
    categories, category_index = _encode_dictionary(events["category"], catalogue["category"])
    order_id = pl.col("order_id")
    # Rebinding `events` frees the input if the caller holds no other reference to it.
    events = events.select(
        user=user_index,
        time=pl.col("timestamp").dt.epoch("s"),
        item=item_index,
        category=category_index,
        type=type_index,
        hour=pl.col("timestamp").dt.convert_time_zone(timezone).dt.hour(),
        value=pl.col("value"),
        # Without an order id, a user's events with equal timestamps form one order.
        order=pl.when(order_id.is_not_null())
        .then(order_id.hash())
        .otherwise(pl.col("timestamp").hash())
        .cast(pl.UInt32, wrap_numerical=True),
    )
    items = _build_item_table(item_ids, catalogue, categories, events)
    if MISSING_INDEX in category_index:
        # An item index of MISSING_INDEX selects the appended element.
        item_categories = pl.lit(items["category"].extend_constant(MISSING_INDEX, 1))
        events = events.with_columns(
            category=pl.when(pl.col("category") == MISSING_INDEX)
            .then(item_categories.gather(pl.col("item")))
            .otherwise("category")
        )
    return Snapshot(
        events=_sort_events(events, len(user_ids)),
        users=user_ids.to_frame(),
        types=pl.DataFrame([type_names, type_roles]),
        items=items,
        categories=categories.to_frame(),
    )


def create_categorical_dtype() -> pl.Categorical:
    """Return a categorical type with a private dictionary, which is freed with its columns.

    Such a column takes a quarter of the memory of a string column.
    """
    return pl.Categorical(pl.Categories.random())


def _encode_dictionary(
    column: pl.Series, extra_values: pl.Series | None = None
) -> tuple[pl.Series, pl.Series]:
    """Return the sorted distinct values of both arguments, and each row's index among them.

    A null in `column` gets MISSING_INDEX.
    """
    if not isinstance(column.dtype, pl.Categorical):
        column = column.cast(create_categorical_dtype())
    codes = column.to_physical().cast(pl.Int32).fill_null(MISSING_INDEX).to_numpy()
    # One row of `column` for each code. The last element is for nulls.
    row_by_code = np.full(codes.max(initial=0) + 2, MISSING_INDEX, np.int32)
    row_by_code[codes] = np.arange(len(codes), dtype=np.int32)
    used_codes = np.flatnonzero(row_by_code[:-1] != MISSING_INDEX)
    values = column[row_by_code[used_codes]].cast(pl.String)
    dictionary = (
        values if extra_values is None else pl.concat([values, extra_values]).drop_nulls().unique()
    ).sort()
    index_by_code = np.full(len(row_by_code), MISSING_INDEX, np.int32)
    index_by_code[used_codes] = dictionary.search_sorted(values).to_numpy()
    return dictionary, pl.Series(index_by_code[codes])


def _build_item_table(
    item_ids: pl.Series, catalogue: pl.DataFrame, categories: pl.Series, events: pl.DataFrame
) -> pl.DataFrame:
    """Give each item its category in `catalogue`, or else the most frequent one in `events`."""
    categorised_ids = catalogue.drop_nulls("category")["item_id"]
    is_uncategorised = ~item_ids.is_in(categorised_ids.implode()).to_numpy()
    event_categories = (
        events.select("item", "category")
        .filter(
            np.append(is_uncategorised, False)[events["item"].to_numpy()],
            pl.col("category") != MISSING_INDEX,
        )
        .group_by("item", "category")
        .len()
        .sort("len", "category")
        .unique("item", keep="last")
        .select("item", event_category="category")
    )
    catalogue_category = pl.col("category").cast(pl.Enum(categories)).to_physical().cast(pl.Int32)
    category = pl.coalesce(catalogue_category, "event_category", MISSING_INDEX)
    return (
        item_ids.to_frame()
        .with_columns(item=pl.int_range(pl.len(), dtype=pl.Int32))
        .join(catalogue, on="item_id", how="left", maintain_order="left")
        .join(event_categories, on="item", how="left", maintain_order="left")
        .select("item_id", "title", category=category.cast(pl.Int32))
    )


def _sort_events(events: pl.DataFrame, user_count: int) -> pl.DataFrame:
    """Sort one chunk of users at a time, because a sort takes twice the memory of its input."""
    return pl.concat(
        events.filter(pl.col("user").is_between(start, start + SORT_CHUNK_USERS, "left")).sort(
            "user", "time", "item", "category", "type", "value"
        )
        for start in range(0, user_count + 1, SORT_CHUNK_USERS)
    )
