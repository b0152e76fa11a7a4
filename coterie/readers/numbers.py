"""Parsing of formatted numbers: decimal commas, thousands separators and currency symbols."""

from dataclasses import dataclass, field

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.events.validation import build_rejections, quote_value
from coterie.readers.options import DecimalMark

_NULL_MARKERS = ["", "-", "–", "—", "na", "n/a", "none", "null"]
_CURRENCY_PATTERN = r"(?:[A-Z]{0,3}\p{Sc}|[A-Z]{3}|(?i:kr|zł|kč|ft|rs|lei|руб|fr)\.?|[円元R])"
# Integers, 1.234 and 1,234 match both patterns. Any other number identifies its decimal mark.
_DECIMAL_POINT_PATTERN = r"^-?(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})?(\.\d*)?([eE][+-]?\d+)?$"
_DECIMAL_COMMA_PATTERN = r"^-?(\d+|[1-9]\d{0,2}(\.\d{3})+)?(,\d*)?([eE][+-]?\d+)?$"
_PLAIN_NUMBER_PATTERN = r"^-?[0-9]+(\.[0-9]{1,2})?$"  # never ambiguous


@dataclass
class DecimalMarkDetector:
    """Accumulates evidence about the decimal mark of each numeric field, chunk by chunk."""

    observed_marks: dict[str, set[DecimalMark]] = field(default_factory=dict)
    # The line number and text of each field's first cell whose value depends on the mark.
    ambiguous_cells: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add_cells(self, cells: pl.Series, line_numbers: pl.Series) -> None:
        """Record the evidence in `cells`, whose name is the field."""
        if cells.dtype != pl.String:
            return
        marks = self.observed_marks.setdefault(cells.name, set())
        cells_with_marks = cells.filter(cells.str.contains_any([".", ","]))
        if cells_with_marks.str.contains(_PLAIN_NUMBER_PATTERN).all():  # fast path
            if len(cells_with_marks):
                marks.add(".")
            return
        texts, with_point, with_comma = _parse_with_both_marks(cells_with_marks)
        if (with_point.is_not_null() & with_comma.is_null()).any():
            marks.add(".")
        if (with_comma.is_not_null() & with_point.is_null()).any():
            marks.add(",")
        ambiguous = texts.filter(with_point != with_comma)
        if len(ambiguous) and cells.name not in self.ambiguous_cells:
            line_number = line_numbers.filter(cells == ambiguous[0])[0]
            self.ambiguous_cells[cells.name] = line_number, ambiguous[0]

    def detect_mark(self, field_name: str, column: str) -> DecimalMark:
        """Return the mark observed in `field_name`, or else the one observed in the other fields.

        Raise InvalidInputError if no single mark was observed and a cell's value depends on it.
        """
        marks = self.observed_marks.get(field_name) or set().union(*self.observed_marks.values())
        if len(marks) == 1:
            return next(iter(marks))
        if field_name in self.ambiguous_cells:
            line_number, text = self.ambiguous_cells[field_name]
            raise InvalidInputError(
                f"Line {line_number}: {quote_value(text)} in column {quote_value(column)} may have "
                "a decimal mark or a thousands separator. "
                "Give the decimal mark with --decimal '.' or --decimal ','.",
                "ambiguous_decimal",
            )
        return "."


def parse_numbers(
    cells: pl.Series, decimal_mark: DecimalMark, rejections: list[pl.DataFrame]
) -> pl.Series:
    """Return `cells` as Float64. An unparseable cell is null and is added to `rejections`.

    `decimal_mark` applies only to the cells that are valid with either mark.
    """
    if cells.dtype.is_numeric():
        return cells.cast(pl.Float64)
    cells = cells.cast(pl.String)
    if decimal_mark == ".":
        numbers = cells.cast(pl.Float64, strict=False)
        if numbers.null_count() == cells.null_count():
            return numbers
    parsed = _parse_with_both_marks(cells)
    preference = ("point", "comma") if decimal_mark == "." else ("comma", "point")
    values = parsed.select(pl.coalesce(preference)).to_series()
    numbers = cells.replace_strict(parsed["text"], values, default=None, return_dtype=pl.Float64)
    has_content = ~cells.str.strip_chars().str.to_lowercase().is_in(_NULL_MARKERS)
    rejections.append(
        build_rejections(
            numbers.is_null() & has_content, "bad_number", f"{cells.name} is not a number", cells
        )
    )
    return numbers


def _parse_with_both_marks(texts: pl.Series) -> pl.DataFrame:
    """Return each distinct `text`, and its value or null with a decimal `point` and `comma`."""
    normalized = pl.col("normalized")
    with_point = normalized.str.replace_all(",", "", literal=True)
    with_comma = normalized.str.replace_all(".", "", literal=True).str.replace(
        ",", ".", literal=True
    )
    return (
        texts.drop_nulls()
        .unique(maintain_order=True)
        .to_frame("text")
        .with_columns(normalized=_normalize_number(pl.col("text")))
        .select(
            "text",
            point=pl.when(normalized.str.contains(_DECIMAL_POINT_PATTERN)).then(
                with_point.cast(pl.Float64, strict=False)
            ),
            comma=pl.when(normalized.str.contains(_DECIMAL_COMMA_PATTERN)).then(
                with_comma.cast(pl.Float64, strict=False)
            ),
        )
    )


def _normalize_number(text: pl.Expr) -> pl.Expr:
    """Strip spaces, apostrophes and currencies, and write any negative with a leading minus."""
    return (
        text.str.normalize("NFKC")
        .str.replace_all(r"[\s'’]|^\+", "")
        .str.replace_all("[−–]", "-")
        .str.replace(rf"^([-(]?){_CURRENCY_PATTERN}", "$1")
        .str.replace(rf"{_CURRENCY_PATTERN}([-)]?)$", "$1")
        .str.replace(r"[.,]-$", "")  # "12,-" means 12.00, not -12
        .str.replace(r"^\((.*)\)$|^(.*)-$", "-$1$2")
    )
