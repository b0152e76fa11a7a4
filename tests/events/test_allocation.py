"""Allocation of a total to weighted shares."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie.events.allocation import allocate_total


@pytest.mark.parametrize(
    ("total", "weights", "expected"),
    [
        (22.5, [19, 6], [17.1, 5.4]),
        (100, [1, 1, 1], [33.33, 33.34, 33.33]),
        (-10, [3, None, 1], [-7.5, 0, -2.5]),
        (10, [-5, 2, 0], [0, 10, 0]),
        (9, [None, 0, -1], [3, 3, 3]),
        (0.1 + 0.2, [1, 2], [0.1, 0.2]),
        (1.005, [1, 1], [0.5025, 0.5025]),
        (5, [], []),
    ],
)
def test_shares_are_proportional_to_the_positive_weights(total, weights, expected):
    assert allocate_total(total, weights) == expected


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.decimals(-(10**9), 10**9, places=2) | st.decimals(-(10**4), 10**4, places=5),
    st.lists(st.none() | st.floats(-10, 1e9), min_size=1, max_size=20),
)
def test_shares_add_up_to_the_total_and_are_within_a_cent_of_exact(total, weights):
    shares = [Decimal(str(share)) for share in allocate_total(float(total), weights)]
    assert sum(shares) == total
    if total == round(total, 2):
        assert all(share == round(share, 2) for share in shares)
    positive_weights = [Decimal(max(weight or 0, 0)) for weight in weights]
    if any(positive_weights):
        for share, weight in zip(shares, positive_weights, strict=True):
            assert abs(share - total * weight / sum(positive_weights)) < Decimal("0.0101")
