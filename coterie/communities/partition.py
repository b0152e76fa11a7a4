"""The stored classifier that assigns embeddings to communities, in rebuilds and when serving.

API processes import this module, so it depends on NumPy only.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np

from coterie.common.types import FloatArray, IntArray

PARTITION_FILE = "partition.npz"
NO_ID = 0  # for an absent niche or runner-up; ids start at 1
RUNNER_UP_COUNT = 2
CHUNK_ROWS = 8_192  # bounds memory to a few MB, however large the memory-mapped table is
MAX_ACTIVITY_BINS = 20
MIN_BIN_SIZE = 30  # the fewest users from whom a mean distance is estimated


@dataclass(frozen=True)
class Assignment:
    """Each user's community, runners-up and niche. Strengths are a softmax over all communities."""

    community: IntArray  # [users]
    strength: FloatArray  # [users]
    runners_up: IntArray  # [users, 2], NO_ID where there are too few communities
    runner_up_strengths: FloatArray  # [users, 2]
    niche: IntArray  # [users], NO_ID for most users


@dataclass(frozen=True)
class Partition:
    """A user belongs to the community with the highest `embedding @ weights.T + offsets`.

    Niche n contains the users whose cosine to `niche_centres[n - 1]` is at least
    `niche_floors[n - 1]`. The field names are the keys of PARTITION_FILE.
    """

    ids: IntArray  # [communities], ascending
    centres: FloatArray  # [communities, width], unit-length centroids
    weights: FloatArray  # [communities, width]
    offsets: FloatArray  # [communities]
    niche_centres: FloatArray  # [niches, width], unit-length centroids
    niche_floors: FloatArray  # [niches], cosine thresholds
    method: str  # the clustering method that first found the communities

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        np.savez(directory / PARTITION_FILE, **vars(self))

    @classmethod
    def load(cls, directory: Path) -> Self:
        with np.load(directory / PARTITION_FILE, allow_pickle=False) as archive:
            arrays = {field.name: archive[field.name] for field in fields(cls)}
        return cls(method=str(arrays.pop("method")), **arrays)

    def assign_users(self, embeddings: FloatArray) -> Assignment:
        """Classify unit-length `embeddings` [users, width], which may be memory-mapped."""
        shape = (len(embeddings), 1 + RUNNER_UP_COUNT)
        top_ids, strengths = np.full(shape, NO_ID, np.int32), np.zeros(shape, np.float32)
        niche_ids = np.full(len(embeddings), NO_ID, np.int32)
        for rows, chunk in iter_chunks(embeddings):
            scores = chunk @ self.weights.T + self.offsets
            exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
            totals, chunk_rows = exponentials.sum(axis=1), np.arange(len(chunk))
            for rank in range(min(shape[1], len(self.ids))):
                columns = scores.argmax(axis=1)
                top_ids[rows, rank] = self.ids[columns]
                strengths[rows, rank] = exponentials[chunk_rows, columns] / totals
                scores[chunk_rows, columns] = -np.inf
            if len(self.niche_floors):
                margins = chunk @ self.niche_centres.T - self.niche_floors
                niche_ids[rows] = np.where(
                    margins.max(axis=1) >= 0, margins.argmax(axis=1) + 1, NO_ID
                )
        return Assignment(
            community=top_ids[:, 0].copy(),
            strength=strengths[:, 0].copy(),
            runners_up=top_ids[:, 1:],
            runner_up_strengths=strengths[:, 1:],
            niche=niche_ids,
        )

    def compute_outlier_scores(
        self, embeddings: FloatArray, assignment: Assignment, event_counts: IntArray
    ) -> FloatArray:
        """Return the z-score [users] of each user's cosine distance to their community's centroid.

        Communities differ in spread, and short histories give noisier embeddings. So a distance is
        centred within the community, then standardised among users with similar `event_counts`.
        """
        labels = np.searchsorted(self.ids, assignment.community)
        distances = np.empty(len(embeddings))
        for rows, chunk in iter_chunks(embeddings):
            distances[rows] = 1 - np.einsum("ij,ij->i", chunk, self.centres[labels[rows]])
        residuals = distances - _broadcast_group_means(distances, labels)
        activity_bins = assign_activity_bins(event_counts)
        residuals -= _broadcast_group_means(residuals, activity_bins)
        std = np.sqrt(_broadcast_group_means(residuals**2, activity_bins))
        return (residuals / np.maximum(std, np.finfo(np.float32).resolution)).astype(np.float32)


def iter_chunks(embeddings: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
    """Yield consecutive slices of up to CHUNK_ROWS rows, each with its float32 embeddings."""
    for start in range(0, len(embeddings), CHUNK_ROWS):
        rows = slice(start, start + CHUNK_ROWS)
        yield rows, np.asarray(embeddings[rows], dtype=np.float32)


def assign_activity_bins(event_counts: IntArray) -> IntArray:
    """Return the quantile bin [users] of `event_counts`, from 0. Equal counts share a bin."""
    bin_count = min(MAX_ACTIVITY_BINS, len(event_counts) // MIN_BIN_SIZE)
    if bin_count < 2:
        return np.zeros(len(event_counts), np.int64)
    return np.searchsorted(
        np.quantile(event_counts, np.arange(1, bin_count) / bin_count), event_counts
    )


def _broadcast_group_means(values: FloatArray, groups: IntArray) -> FloatArray:
    """Return, for each element of `values`, the mean of its group."""
    means: FloatArray = np.bincount(groups, values) / np.maximum(np.bincount(groups), 1)
    return means[groups]
