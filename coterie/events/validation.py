"""Validation rules for every row, whether it came from a request, a Segment message or a file.

The rules run on Arrow kernels, which take microseconds for one row and scale to a million rows.
A Polars query has a startup cost of a third of a millisecond, and far more on a busy machine.
"""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from coterie.common.limits import (
    MAX_FUTURE_OFFSET,
    MAX_ID_LENGTH,
    MAX_NUMBER,
    MAX_TEXT_LENGTH,
    MIN_TIMESTAMP,
)
from coterie.events.schemas import REJECTION_SCHEMA, ValidatedBatch, create_empty_frame

_LONG_TEXT_FIELDS = ("category", "title", "value")
_MAX_QUOTED_LENGTH = 40  # long enough to search the input for the value


def quote_value(value: object) -> str:
    """Return `value` for an error message: truncated, quoted, with NUL and surrogates escaped."""
    text = str(value)
    return repr(text[:_MAX_QUOTED_LENGTH] + "…" * (len(text) > _MAX_QUOTED_LENGTH))


def build_rejections(
    is_invalid: pl.Series, code: str, message: str, values: pl.Series
) -> pl.DataFrame:
    """Return a `REJECTION_SCHEMA` row for each row index at which `is_invalid` is true.

    Each message is `message` followed by that row's entry in `values`.
    """
    indexes = is_invalid.arg_true()
    messages = [f"{message}: {quote_value(value)}" for value in values.gather(indexes)]
    return pl.DataFrame(
        {"position": indexes, "code": [code] * len(indexes), "message": messages}, REJECTION_SCHEMA
    )


def validate_rows(
    rows: pl.DataFrame,
    required_fields: Sequence[str],
    rejections: Sequence[pl.DataFrame] = (),
    positions: pl.Series | Sequence[int] | None = None,
) -> ValidatedBatch:
    """Return the valid `rows`, and the first rejection of each invalid row.

    `rejections` holds parse errors by row index, which take precedence over rule violations.
    In the result, a rejection's position is `positions[row index]`, by default the row index.
    """
    rejections = [frame for frame in rejections if frame.height]
    for column in rows.get_columns():
        name = column.name
        if name == "scope":  # derived by a reader, never input
            continue
        for is_invalid, code, reason in _evaluate_rules(column, name in required_fields):
            if is_invalid.true_count:
                indexes = pl.Series("position", is_invalid).arg_true().cast(pl.Int64).to_frame()
                message = pl.lit(f"{name} {reason}")
                rejections.append(indexes.with_columns(code=pl.lit(code), message=message))
    if not rejections:
        return ValidatedBatch(rows, create_empty_frame(REJECTION_SCHEMA))
    rejected = pl.concat(rejections).unique("position", keep="first").sort("position")
    valid_rows = rows.filter(~pl.int_range(rows.height).is_in(rejected["position"].implode()))
    if positions is not None:
        rejected = rejected.with_columns(
            position=pl.Series(positions, dtype=pl.Int64).gather(rejected["position"])
        )
    return ValidatedBatch(valid_rows, rejected)


def _evaluate_rules(
    column: pl.Series, is_required: bool
) -> Iterator[tuple[pa.BooleanArray, str, str]]:
    """Yield the violation mask, error code and reason of each rule that applies to `column`."""
    if is_required and column.has_nulls():
        yield column.to_arrow().is_null(), "missing_field", "is missing"
    if column.null_count() == len(column):
        return
    values = column.to_arrow()
    if pa.types.is_large_string(values.type):
        max_length = MAX_TEXT_LENGTH if column.name in _LONG_TEXT_FIELDS else MAX_ID_LENGTH
        # One look at the concatenated strings usually makes the per-row kernels unnecessary.
        data_buffer = values.buffers()[-1].to_pybytes()
        if len(data_buffer) > max_length:
            is_too_long = _is_out_of_range(pc.utf8_length(values), 0, max_length)
            yield is_too_long, "too_long", f"is longer than {max_length:,} characters"
        if b"\0" in data_buffer:
            yield pc.match_substring(values, "\0"), "bad_text", "contains a NUL or invalid Unicode"
    elif pa.types.is_float64(values.type):
        reason = f"must be a finite number no larger than {MAX_NUMBER:.0e}"
        yield _is_out_of_range(values, -MAX_NUMBER, MAX_NUMBER), "bad_number", reason
    else:
        earliest = int(MIN_TIMESTAMP.timestamp() * 1e6)
        latest = int((int(time.time()) + MAX_FUTURE_OFFSET.total_seconds()) * 1e6)
        yield (
            _is_out_of_range(values.view(pa.int64()), earliest, latest),
            "bad_timestamp",
            f"is before {MIN_TIMESTAMP.year} or more than {MAX_FUTURE_OFFSET.days} days "
            "in the future",
        )


def _is_out_of_range(values: pa.Array, minimum: float, maximum: float) -> pa.BooleanArray:
    """Return a mask of the `values` that are outside [`minimum`, `maximum`] or are NaN."""
    lower, upper = _convert_to_scalars(minimum, maximum)
    return pc.invert(pc.and_(pc.greater_equal(values, lower), pc.less_equal(values, upper)))


@lru_cache(maxsize=16)
def _convert_to_scalars(*numbers: float) -> tuple[pa.Scalar, ...]:
    return tuple(pl.Series(numbers).to_arrow())  # pa.scalar would import pandas
