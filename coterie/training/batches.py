"""Samples P×K batches: P anchors with up to K - 1 positives each, split at a cutoff time."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from coterie.common.isolation import run_isolated
from coterie.common.sparse import SparseMatrix, apply_tfidf
from coterie.common.types import FloatArray, IntArray
from coterie.evaluation.foresight import HeldOutInteractions, select_token_kind
from coterie.features.histories import Histories
from coterie.features.sequences import StepSequences, build_sequences
from coterie.features.splits import compute_holdout_mask, compute_period
from coterie.features.vocabulary import Vocabulary
from coterie.settings.model import ModelSettings, TimeLoss
from coterie.training.augmentation import drop_tokens
from coterie.training.pair_labeling import PairMasks, create_pair_labeler, split_into_blocks

# The share of events after each cutoff. With a single cutoff the model would overfit to it.
HOLDOUT_SHARES = (0.15, 0.25, 0.35, 0.5)


@dataclass(frozen=True)
class TrainingBatch:
    """The users of one batch, with their events before and after the cutoff."""

    rows: IntArray  # [batch], the users' rows in the training histories
    pair_masks: PairMasks
    earlier_sequences: StepSequences
    returning_indices: IntArray  # [returning], batch indices of the users who have later events
    later_tfidf: SparseMatrix  # [returning, tokens], TF-IDF vectors of those events
    foresight_gains: FloatArray  # [returning, returning], similarity of two users' later events
    discovery_gains: FloatArray  # [returning, batch], similarity of new items to earlier items


class BatchSampler:
    """Samples training batches, each from one block of users and one cutoff.

    Pairs are labelled from full histories while the encoder sees only the events before the
    cutoff, so the encoder has to predict later behaviour.
    """

    def __init__(
        self, histories: Histories, vocabulary: Vocabulary, settings: ModelSettings, seed: int
    ) -> None:
        remapped = vocabulary.remap_histories(histories)
        labeler = create_pair_labeler(histories, vocabulary, settings)
        self._blocks = blocks = split_into_blocks(histories.user_count, np.random.default_rng(seed))
        self._label_block = cache(lambda block_index: labeler.label_pairs(blocks[block_index]))
        self._settings = settings
        self._hard_negatives = np.full(histories.user_count, -1)
        kind = select_token_kind(histories)

        def build_split(share: float) -> tuple[StepSequences, SparseMatrix, HeldOutInteractions]:
            is_later = (
                compute_holdout_mask(histories, share)
                if share
                else np.zeros(len(remapped.user_index), bool)
            )
            earlier = remapped.filter_events(~is_later)
            return (
                build_sequences(earlier, vocabulary.with_overrides(period=compute_period(earlier))),
                apply_tfidf(remapped.filter_events(is_later).count_tokens(), vocabulary.weights),
                HeldOutInteractions.from_histories(
                    histories.filter_events(~is_later), histories.filter_events(is_later), kind
                ),
            )

        shares = HOLDOUT_SHARES if settings.uses_loss_family(TimeLoss) else (0,)
        with ThreadPoolExecutor() as pool:
            self._splits = list(pool.map(build_split, shares))

    def sample_batch(self, rng: np.random.Generator) -> TrainingBatch:
        """Return random anchors together with sampled positives and any offline hard negatives."""
        block_index = int(rng.integers(len(self._blocks)))
        block_rows, pair_masks = self._blocks[block_index], self._label_block(block_index)
        sequences, later_tfidf, held_out = self._splits[rng.integers(len(self._splits))]
        has_earlier_events = sequences.features[block_rows, -1, 0] > 0
        anchors = rng.permutation(np.flatnonzero(has_earlier_events))[: self._settings.anchors]

        # Shuffle the positive pairs within each anchor, and keep the first K - 1 of them.
        pair_anchors, pair_positives = np.nonzero(pair_masks.positive[anchors] & has_earlier_events)
        order = np.argsort(pair_anchors + rng.random(len(pair_anchors)))
        ranks = np.arange(len(pair_anchors)) - np.searchsorted(pair_anchors, pair_anchors)
        positives = pair_positives[order][ranks < self._settings.users_per_anchor - 1]

        is_hard_negative = np.isin(block_rows, self._hard_negatives[block_rows[anchors]])
        negatives = np.flatnonzero(is_hard_negative & has_earlier_events)
        indices = np.unique(np.concatenate([anchors, positives, negatives]))
        rows = block_rows[indices]
        returning = np.flatnonzero(held_out.is_returning[rows])
        return TrainingBatch(
            rows=rows,
            pair_masks=pair_masks.select_users(indices),
            earlier_sequences=drop_tokens(
                sequences.select_users(rows), self._settings.augment.get("forget", 0), rng
            ),
            returning_indices=returning,
            later_tfidf=later_tfidf[rows[returning]],
            foresight_gains=_scale_to_unit_std(held_out.compute_foresight_gains(rows[returning])),
            discovery_gains=_scale_to_unit_std(held_out.compute_discovery_gains(rows)[returning]),
        )

    def mine_hard_negatives(self, embeddings: FloatArray) -> None:
        """Make later batches include each anchor's nearest negative in `embeddings`.

        `embeddings` is [users, width], with a row for each user of the training histories.
        """
        arrays: dict[str, Any] = {"user_count": len(embeddings), "block_count": len(self._blocks)}
        for block_index, rows in enumerate(self._blocks):
            arrays[f"rows{block_index}"] = rows
            arrays[f"embeddings{block_index}"] = embeddings[rows]
            arrays[f"negative{block_index}"] = self._label_block(block_index).negative
        with TemporaryDirectory() as temp_directory:
            blocks_path = Path(temp_directory, "blocks.npz")
            np.savez(blocks_path, **arrays)
            self._hard_negatives[:] = run_isolated(
                "coterie.training.nearest_negatives:search_nearest_negatives", path=blocks_path
            )


def _scale_to_unit_std(gains: FloatArray) -> FloatArray:
    return gains / np.float32(gains.std() + 1e-9) if gains.size else gains
