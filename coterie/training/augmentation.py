"""Data augmentation: random changes to a step sequence that its embedding should be robust to."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from coterie.features.sequences import StepSequences
from coterie.settings.model import Augmentation


def drop_tokens(
    sequences: StepSequences, probability: float, rng: np.random.Generator
) -> StepSequences:
    """Return `sequences` with each token of each step dropped with the given `probability`."""
    if not probability:
        return sequences
    tokens = sequences.tokens.copy()
    tokens.data *= rng.random(tokens.nnz, np.float32) >= probability
    tokens.eliminate_zeros()
    return StepSequences(tokens, sequences.features)


def augment_steps(
    vectors: Tensor, features: Tensor, strengths: Mapping[Augmentation, float]
) -> tuple[Tensor, Tensor]:
    """Return `vectors` [users, steps, width] and `features` [users, steps, features], augmented.

    Applies `swap`, `noise`, `mask` and `crop` from `strengths`. The newest step is never dropped.
    """
    step_mask = features[:, :, 0]
    step_index = torch.arange(step_mask.shape[1], device=vectors.device)
    if swap_probability := strengths.get("swap"):
        # Only real steps are shifted, and only towards the end, so the padding stays in front.
        shifts = 1.5 * (torch.rand_like(step_mask) < swap_probability) * step_mask
        vectors = vectors.take_along_dim((step_index + shifts).argsort(dim=1)[:, :, None], dim=1)
    if noise_strength := strengths.get("noise"):
        noise_std = noise_strength * vectors.detach().std(2, keepdim=True)
        vectors = vectors + noise_std * torch.randn_like(vectors)
    if {"mask", "crop"} & set(strengths):
        is_dropped = torch.rand_like(step_mask) < strengths.get("mask", 0)
        lengths = step_mask.sum(dim=1, keepdim=True)
        crop_lengths = torch.rand_like(lengths) * strengths.get("crop", 0) * lengths
        is_dropped |= step_mask.cumsum(dim=1) <= crop_lengths
        is_kept = ~(is_dropped & (step_index < step_index[-1]))[:, :, None]
        vectors, features = vectors * is_kept, features * is_kept
    return vectors, features
