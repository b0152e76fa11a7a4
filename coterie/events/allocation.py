"""Allocation of an order-level amount to the order's lines."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from coterie.events.coercion import MONEY_DECIMALS

CENT_DECIMALS = 2


def allocate_total(total: float, weights: Sequence[float | None]) -> list[float]:
    """Return one share of `total` per weight, in proportion to the positive `weights`.

    Any other weight gets 0, unless no weight is positive: then the shares are equal. The shares
    add up to `total`, in whole cents if `total` is, and else to `MONEY_DECIMALS` decimals.
    """
    positive_weights = [weight if weight and weight > 0 else 0.0 for weight in weights]
    if not any(positive_weights):
        positive_weights = [1.0] * len(weights)
    is_in_cents = round(total, CENT_DECIMALS) == round(total, MONEY_DECIMALS)
    decimals = CENT_DECIMALS if is_in_cents else MONEY_DECIMALS
    # Rounding the cumulative shares, not each share, keeps the rounding errors from accumulating.
    cumulative_weights = list(accumulate(positive_weights))
    cumulative_shares = [
        round(total * (weight / cumulative_weights[-1]), decimals) for weight in cumulative_weights
    ]
    # Adding 0.0 turns -0.0 into 0.0.
    return [round(end - start, decimals) + 0.0 for start, end in pairwise([0, *cumulative_shares])]
