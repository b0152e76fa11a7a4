"""An encoder's tokens, their weights, and the parameters that convert histories to sequences."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from coterie.common.types import FloatArray, IntArray
from coterie.features.histories import Histories, tokenize_snapshot
from coterie.features.snapshot import MISSING_INDEX, Snapshot

TOKENS_FILE = "vocabulary.arrow"
SEQUENCE_CONFIG_FILE = "reading.json"


class SequenceConfig(BaseModel, frozen=True):
    """The parameters of tokenisation and of `build_sequences`, stored with each release."""

    step: Literal["span", "event"]
    history_steps: int
    recency: float  # the newest events weigh 1 + recency times as much as the oldest
    period: tuple[int, int]  # the start and end of the training events, in Unix seconds
    type_weights: dict[str, float]
    words: bool  # whether title words are tokens


@dataclass(frozen=True)
class Vocabulary:
    keys: pl.Series  # [tokens], each "kind:text", by descending document frequency
    weights: FloatArray  # [tokens]
    sequence_config: SequenceConfig

    @cached_property
    def _sorted_keys(self) -> tuple[pl.Series, IntArray]:
        """The keys in alphabetical order, and the token index of each."""
        order = self.keys.arg_sort()
        return self.keys.gather(order), order.to_numpy().astype(np.int64)

    def find_token_indices(self, keys: pl.Series) -> IntArray:
        """Return the token index of each of `keys`, or MISSING_INDEX for an unknown key."""
        sorted_keys, token_indices = self._sorted_keys
        if keys.is_empty():  # `clip` would fail if the vocabulary were empty too
            return token_indices[:0]
        positions = sorted_keys.search_sorted(keys).clip(upper_bound=len(sorted_keys) - 1)
        is_known = (sorted_keys.gather(positions) == keys).to_numpy()
        return np.where(is_known, token_indices[positions.to_numpy()], MISSING_INDEX)

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a copy in which `overrides` replace fields of `sequence_config`."""
        return replace(self, sequence_config=self.sequence_config.model_copy(update=overrides))

    def remap_histories(self, histories: Histories) -> Histories:
        """Return `histories` with this vocabulary's token indices. Unknown tokens are dropped."""
        return histories.remap_tokens(self.find_token_indices(histories.token_keys), self.keys)

    def tokenize_snapshot(self, snapshot: Snapshot) -> Histories:
        """Tokenise `snapshot`, and remap the result to this vocabulary."""
        return self.remap_histories(tokenize_snapshot(snapshot, self.sequence_config.words))

    def save(self, directory: Path) -> None:
        pl.DataFrame({"key": self.keys, "weight": self.weights}).write_ipc(directory / TOKENS_FILE)
        (directory / SEQUENCE_CONFIG_FILE).write_text(
            self.sequence_config.model_dump_json(), encoding="utf-8"
        )

    @classmethod
    def load(cls, directory: Path) -> Self:
        tokens = pl.read_ipc((directory / TOKENS_FILE).read_bytes())
        config = SequenceConfig.model_validate_json((directory / SEQUENCE_CONFIG_FILE).read_bytes())
        return cls(tokens["key"], tokens["weight"].to_numpy(), config)
