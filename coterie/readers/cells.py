"""Conversion of cells of any type to Polars series, and of those series to text."""

import re
from collections.abc import Sequence
from types import NoneType
from typing import Any

import polars as pl

from coterie.events.coercion import EXACT_INTEGER_LIMIT, convert_to_text

_COMMA_BETWEEN_DIGITS = re.compile(r"\d,\d")
_THREE_DECIMALS = re.compile(r"\.\d{3}$")
_SURROGATE = re.compile("[\ud800-\udfff]")


def build_column_from_cells(name: str, cells: Sequence[Any]) -> pl.Series:
    """Return `cells` as Float64 if they are floats, possibly mixed with integers; else as String.

    Floats are not converted to text, in which 1.234 would have an ambiguous decimal mark.
    """
    cell_types = set(map(type, cells)) - {NoneType}
    if cell_types == {float} or (
        cell_types == {float, int}
        and all(abs(cell) < EXACT_INTEGER_LIMIT for cell in cells if cell)
    ):
        return pl.Series(name, cells, pl.Float64)
    if float in cell_types and any(
        type(cell) is str and _COMMA_BETWEEN_DIGITS.search(cell) for cell in cells
    ):
        # Write 1.234 as "1.2340", so that a column with decimal commas does not parse it as 1234.
        cells = [
            f"{cell}0" if type(cell) is float and _THREE_DECIMALS.search(str(cell)) else cell
            for cell in cells
        ]
    if cell_types - {str}:
        cells = [None if cell is None else convert_to_text(cell) for cell in cells]
    try:
        return pl.Series(name, cells, pl.String)
    except UnicodeEncodeError:
        # Polars cannot store a lone surrogate. Validation rejects the NUL with the same error code.
        return pl.Series(name, [cell and _SURROGATE.sub("\0", cell) for cell in cells], pl.String)


def simplify_dtype(cells: pl.Series) -> pl.Series:
    """Return `cells` with a string, numeric or date dtype."""
    if cells.dtype.is_numeric() or cells.dtype in (pl.String, pl.Datetime, pl.Date):
        return cells
    if cells.dtype == pl.Binary:
        return build_column_from_cells(
            "", [cell and cell.decode(errors="surrogateescape") for cell in cells]
        )
    if cells.dtype.is_nested() or cells.dtype in (pl.Duration, pl.Object):
        return build_column_from_cells("", cells.to_list())
    return cells.cast(pl.String)


def format_cells(cells: pl.Series, is_id: bool = False) -> pl.Series:
    """Return `cells` as strings, with 17850.0 as "17850" and blank cells as null.

    Unless `is_id`, strings are also stripped and normalised to NFC.
    """
    cell = pl.col(cells.name)
    if cells.dtype.is_float():
        is_integer = (cell == cell.round()) & (cell.abs() < EXACT_INTEGER_LIMIT)
        digits = cell.cast(pl.Int64, strict=False).cast(pl.String)
        text = pl.when(is_integer).then(digits).otherwise(cell.fill_nan(None).cast(pl.String))
    elif cells.dtype != pl.String:
        text = cell.cast(pl.String)
    elif cells.str.contains("^[!-~]" if is_id else "^[!-~]([ -~]*[!-~])?$").all():
        return cells  # fast path for the common case, in which no cell would change
    else:
        stripped = cell.str.strip_chars()
        text = pl.when(stripped != "").then(cell if is_id else stripped.str.normalize("NFC"))
    return cells.to_frame().select(text).to_series().alias(cells.name)


def convert_to_sample_text(cells: pl.Series) -> pl.Series:
    """Return `cells` as text to inspect or to quote. Dates are clipped to a formattable range."""
    name, cells = cells.name, simplify_dtype(cells)
    if cells.dtype.is_temporal():
        microseconds = cells.cast(pl.Datetime("us"), strict=False).cast(pl.Int64)
        cells = microseconds.clip(-(2**55), 2**57).cast(pl.Datetime("us"))
    return format_cells(cells.alias("cells"), is_id=True).alias(name)
