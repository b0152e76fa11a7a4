"""Triplet miners: batch-hard, semi-hard, batch-all and random.

Pair labels are not transitive, so there are no class labels to mine from. Every miner takes
`distances`, `positive_mask` and `negative_mask`, each [batch, batch], and a `margin`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from coterie.settings.model import Distance, Miner


class Triplets(NamedTuple):
    """Batch indices, each [triplets]."""

    anchor: Tensor
    positive: Tensor
    negative: Tensor


def compute_distances(cosines: Tensor, distance: Distance) -> Tensor:
    """Return the distances between unit vectors, given their `cosines`.

    The Mahalanobis distance is Euclidean here, since the network applies its learned linear map.
    """
    if distance == "cosine":
        return 1 - cosines
    return (2 - 2 * cosines).clamp(min=1e-6).sqrt()  # sqrt is not differentiable at 0


def mine_batch_hard(
    distances: Tensor, positive_mask: Tensor, negative_mask: Tensor, margin: float
) -> Triplets:
    """Return each anchor with its farthest positive and its nearest negative."""
    return _select_triplet_per_anchor(distances, -distances, positive_mask, negative_mask)


def mine_random(
    distances: Tensor, positive_mask: Tensor, negative_mask: Tensor, margin: float
) -> Triplets:
    """Return each anchor with a uniformly sampled positive and negative."""
    scores = torch.rand_like(distances)
    return _select_triplet_per_anchor(scores, scores, positive_mask, negative_mask)


def mine_semi_hard(
    distances: Tensor, positive_mask: Tensor, negative_mask: Tensor, margin: float
) -> Triplets:
    """Return each positive pair with its nearest negative that is farther by less than `margin`."""
    anchor, positive = torch.nonzero(positive_mask, as_tuple=True)
    differences = distances[anchor] - distances[anchor, positive][:, None]
    is_semi_hard = negative_mask[anchor] & (differences > 0) & (differences < margin)
    has_negative = is_semi_hard.any(dim=1)
    negative = _find_masked_argmax(-differences, is_semi_hard)
    return Triplets(anchor[has_negative], positive[has_negative], negative[has_negative])


def mine_batch_all(
    distances: Tensor, positive_mask: Tensor, negative_mask: Tensor, margin: float
) -> Triplets:
    """Return every triplet that violates `margin`."""
    anchor, positive = torch.nonzero(positive_mask, as_tuple=True)
    is_violation = distances[anchor] < distances[anchor, positive][:, None] + margin
    pair_index, negative = torch.nonzero(negative_mask[anchor] & is_violation, as_tuple=True)
    return Triplets(anchor[pair_index], positive[pair_index], negative)


def _select_triplet_per_anchor(
    positive_scores: Tensor, negative_scores: Tensor, positive_mask: Tensor, negative_mask: Tensor
) -> Triplets:
    """Return the highest-scoring positive and negative of every anchor that has both."""
    anchor = torch.nonzero(positive_mask.any(dim=1) & negative_mask.any(dim=1)).ravel()
    return Triplets(
        anchor,
        _find_masked_argmax(positive_scores, positive_mask)[anchor],
        _find_masked_argmax(negative_scores, negative_mask)[anchor],
    )


def _find_masked_argmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, -torch.inf).max(dim=1).indices


MINERS: dict[Miner, Callable[[Tensor, Tensor, Tensor, float], Triplets]] = {
    "batch_hard": mine_batch_hard,
    "semi_hard": mine_semi_hard,
    "batch_all": mine_batch_all,
    "random": mine_random,
    "offline": mine_batch_hard,  # BatchSampler adds each anchor's nearest negative to the batch
}
