"""Tokenises a snapshot: an event's tokens are its item, its category and its item's title words."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, get_args

import numpy as np
import polars as pl

from coterie.common.sparse import SparseMatrix, build_csr_matrix
from coterie.common.types import BoolArray, FloatArray, IntArray
from coterie.features.snapshot import MISSING_INDEX, IndexedEvents, Snapshot

TokenKind = Literal["item", "category", "word"]
TOKEN_KINDS: tuple[TokenKind, ...] = get_args(TokenKind)

# Only a user's latest events are read, so that a bot costs no more than a very active customer.
MAX_EVENTS_PER_USER = 5_000
MAX_TITLE_WORDS = 12  # further words are usually a description
WORD_PATTERN = r"\w{2,}"


@dataclass(frozen=True)
class Histories(IndexedEvents):
    """Events with their tokens.

    A subject is a distinct (item, category) pair, and tokens are computed once per subject.
    `events` has the columns user, time, hour, type, value and subject. Each is contiguous and has
    no nulls, so the array properties are read-only views, not copies.
    """

    subject_tokens: SparseMatrix  # [subjects, tokens]
    token_keys: pl.Series  # [tokens], each "kind:text"
    catalogue: pl.DataFrame  # item_id and title, for `format_token`

    @property
    def time(self) -> IntArray:
        """Each event's time in Unix seconds: [events]."""
        return self.events["time"].to_numpy()

    @property
    def hour(self) -> IntArray:
        """Each event's local hour: [events]."""
        return self.events["hour"].to_numpy()

    @property
    def value(self) -> FloatArray:
        """Each event's value, or 0 if it has none: [events]."""
        return self.events["value"].to_numpy()

    @property
    def subject_index(self) -> IntArray:
        """Each event's row in `subject_tokens`: [events]."""
        return self.events["subject"].to_numpy()

    @cached_property
    def temporal_ranks(self) -> tuple[IntArray, IntArray]:
        """The numbers of the same user's strictly older and strictly newer events: 2 × [events]."""
        # A group is the events of one user that have the same time.
        is_group_start = np.ones(len(self.events), bool)
        is_group_start[1:] = (np.diff(self.user_index) != 0) | (np.diff(self.time) != 0)
        group_offsets = np.append(np.flatnonzero(is_group_start), len(self.events))
        group_index = np.cumsum(is_group_start) - 1
        return (
            group_offsets[group_index] - self.user_offsets[self.user_index],
            self.user_offsets[1:][self.user_index] - group_offsets[group_index + 1],
        )

    def format_token(self, token_index: int) -> str:
        """Return a token's kind and text for display. An item shows its title, if it has one."""
        kind, _, text = self.token_keys[token_index].partition(":")
        if kind == "item":
            text = next(iter(self.catalogue.filter(item_id=text)["title"].drop_nulls()), text)
        return f"{kind} {text}"

    def get_kind_mask(self, kind: TokenKind) -> BoolArray:
        """Return which tokens are of `kind`: [tokens]."""
        return self.token_keys.str.starts_with(f"{kind}:").to_numpy()

    def compute_event_weights(self, type_weights: Mapping[str, float]) -> FloatArray:
        """Return the weight of each event's type, by default 1: [events].

        A return always has weight 0, because it does not indicate interest.
        """
        weights = [
            0 if role == "return" else type_weights.get(event_type, 1)
            for event_type, role in self.types.rows()
        ]
        return np.array(weights, np.float32)[self.type_index]

    def count_tokens(self, weights: FloatArray | None = None) -> SparseMatrix:
        """Sum `weights` [events], by default 1 and 0 for a return, into [users, tokens]."""
        weights = self.compute_event_weights({}) if weights is None else weights
        return self.sum_tokens(self.user_index, self.user_count, weights)

    def sum_tokens(self, rows: IntArray, row_count: int, weights: FloatArray) -> SparseMatrix:
        """Add each event's tokens, times its weight, to its row: [row_count, tokens].

        `rows` and `weights` are [events], and `rows` must be ascending.
        """
        shape = (row_count, self.subject_tokens.shape[0])
        return build_csr_matrix(rows, self.subject_index, weights, shape) @ self.subject_tokens

    def remap_tokens(self, new_indices: IntArray, new_keys: pl.Series) -> Self:
        """Replace token t by `new_keys[new_indices[t]]`, or drop it if that is MISSING_INDEX."""
        kept = np.flatnonzero(new_indices != MISSING_INDEX)
        shape = (len(new_indices), len(new_keys))
        mapping = build_csr_matrix(kept, new_indices[kept], np.ones(len(kept)), shape)
        return replace(self, subject_tokens=self.subject_tokens @ mapping, token_keys=new_keys)


def tokenize_snapshot(snapshot: Snapshot, include_words: bool = True) -> Histories:
    """Tokenise each user's last MAX_EVENTS_PER_USER events, with title words if `words` is true.

    The cost grows with the number of items that the events refer to, not with the catalogue.
    """
    events = snapshot.keep_latest_events(MAX_EVENTS_PER_USER).events
    # Each (item, category) pair is packed into one integer. Adding 1 maps MISSING_INDEX to 0.
    radix = len(snapshot.categories) + 1
    pairs = (events["item"].cast(pl.Int64) + 1) * radix + events["category"] + 1
    subjects = pairs.unique().sort()
    subject_index = pairs.replace_strict(
        subjects, pl.int_range(len(subjects), dtype=pl.Int32, eager=True)
    ).cast(pl.Int32)
    item_index, category_index = (
        (digit - 1).replace(MISSING_INDEX, None) for digit in (subjects // radix, subjects % radix)
    )
    titles = (
        snapshot.items["title"].gather(item_index) if include_words else pl.Series(dtype=pl.String)
    )
    tokens = pl.concat(
        [
            _build_token_table("item", snapshot.items["item_id"].gather(item_index)),
            _build_token_table("category", snapshot.categories["category"].gather(category_index)),
            _build_token_table("word", _extract_words(titles)),
        ]
    ).sort("subject", maintain_order=True)
    token_keys = tokens["key"].unique().sort()
    return Histories(
        events=events.select(
            "user", "time", "hour", "type", pl.col("value").fill_null(0), subject=subject_index
        ).rechunk(),
        users=snapshot.users,
        types=snapshot.types,
        subject_tokens=build_csr_matrix(
            rows=tokens["subject"].to_numpy(),
            columns=tokens["key"].rank("dense").to_numpy() - 1,
            values=np.ones(len(tokens)),
            shape=(len(subjects), len(token_keys)),
        ),
        token_keys=token_keys,
        catalogue=snapshot.items,
    )


def _extract_words(titles: pl.Series) -> pl.Series:
    words = titles.cast(pl.String).str.to_lowercase().str.extract_all(WORD_PATTERN)
    return words.list.head(MAX_TITLE_WORDS).list.unique(maintain_order=True)


def _build_token_table(kind: TokenKind, texts: pl.Series) -> pl.DataFrame:
    """Return a (subject, key) row per string. `texts` holds a string or a list for each subject."""
    table = texts.to_frame("key").with_row_index("subject")
    if texts.dtype == pl.List:
        table = table.explode("key")
    return table.drop_nulls().with_columns(key=f"{kind}:" + pl.col("key").cast(pl.String))
