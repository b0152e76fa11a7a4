"""Hypothesis strategies for the fuzz tests, and the invariant that their output must satisfy."""

import json

from hypothesis import strategies as st

TEXTS = st.text(st.characters(categories=["L", "N", "P", "Z", "Cc", "Cs"]), max_size=8)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXTS | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=3,
)


def assert_storable(*frames):
    """Assert that no cell has a NUL, which Postgres rejects, or a NaN, which JSON rejects."""
    for frame in frames:
        for row in frame.iter_rows():
            json.dumps(row, allow_nan=False, default=str)
            assert not any("\0" in cell for cell in row if isinstance(cell, str))
