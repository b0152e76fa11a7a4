"""Detection of the date format of a column."""

from collections import Counter
from dataclasses import dataclass, field

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.events.coercion import EPOCH_UNITS
from coterie.events.validation import quote_value
from coterie.readers.options import DateOrder

DATE_ORDER_LABELS = {"dmy": "day-first", "mdy": "month-first", "ymd": "year-first"}

# Units of numeric timestamps, other than epoch units. The values appear in a layout's notes.
SERIAL_DAYS = "spreadsheet days"
COMPACT_DIGITS = "digits, year first"
# The values that the years 1990 to 2099 have in each unit. The ranges are disjoint.
_UNIT_RANGES: dict[str, list[tuple[float, float]]] = {
    SERIAL_DAYS: [(32_874, 73_050)],
    COMPACT_DIGITS: [(1990e4, 2100e4), (1990e8, 2100e8), (1990e10, 2100e10)],
    **{f"epoch {unit}": [(6e14 / tick, 4e15 / tick)] for unit, (tick, _) in EPOCH_UNITS.items()},
}
MONTH_NUMBERS = {
    name: number
    for number, name in enumerate(
        ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"], 1
    )
}
# A numeric date that does not start with a four-digit year, so that its order must be detected.
_NUMERIC_DATE_PATTERN = (
    r"^(?:[A-Za-z]+\.?,?)?[\s']*[0-9]{1,2}[-/.,\s]+[0-9]{1,2}[-/.,\s]+[0-9]{1,4}"
)


@dataclass(frozen=True)
class DateFormat:
    order: DateOrder  # applies to numeric dates such as 03/04/2024
    unit: str  # applies to numeric timestamps: a key of `_UNIT_RANGES`, or "" if none was detected
    timezone: str  # applies to timestamps without an offset


@dataclass
class DateFormatDetector:
    """Accumulates evidence about the date format of one column, chunk by chunk."""

    unit_counts: Counter[str] = field(default_factory=Counter)
    # Maps the three parts of each distinct numeric date to its first line number and cell text.
    examples: dict[tuple[int, ...], tuple[int, str]] = field(default_factory=dict)

    def add_cells(self, cells: pl.Series, line_numbers: pl.Series) -> None:
        if cells.dtype.is_temporal():
            return
        numbers = cells.cast(pl.Float64, strict=False).drop_nulls()
        for unit, ranges in _UNIT_RANGES.items() if len(numbers) else ():
            self.unit_counts[unit] += sum(int(numbers.is_between(*ends).sum()) for ends in ranges)
        if cells.dtype == pl.String:
            date = pl.col("text").str.normalize("NFKC").str.extract(_NUMERIC_DATE_PATTERN, 0)
            first_occurrences = (
                pl.DataFrame({"line": line_numbers, "text": cells})
                .filter(~pl.col("text").str.contains(r"^[0-9]{4}"))
                .unique("text", keep="first", maintain_order=True)
                .with_columns(date=date)
                .drop_nulls()
                .unique("date", keep="first", maintain_order=True)
                .with_columns(pl.col("date").str.extract_all("[0-9]+"))
            )
            for line_number, text, parts in first_occurrences.iter_rows():
                part1, part2, part3 = map(int, parts)
                if 1 <= min(part1, part2) <= 12 and max(part1, part2) <= 31 and part3 < 2100:
                    self.examples.setdefault((part1, part2, part3), (line_number, text))

    def detect_unit(self) -> str | None:
        """Return the most frequent unit of the numeric timestamps, or None if there are none."""
        return next((unit for unit, count in self.unit_counts.most_common(1) if count), None)

    def find_evidence(self) -> dict[DateOrder, tuple[int, str]]:
        """Return the line number and text of the first date that implies each order."""
        evidence: dict[DateOrder, tuple[int, str]] = {}
        for (part1, part2, _), example in self.examples.items():
            if max(part1, part2) > 12:
                evidence.setdefault("dmy" if part1 > 12 else "mdy", example)
        return evidence

    def detect_order(self, column: str, explicit_order: DateOrder | None) -> DateOrder | None:
        """Return the order of the numeric dates, or `explicit_order` if there are none.

        Raise InvalidInputError if the dates contradict `explicit_order`, or if it is None and the
        dates are ambiguous or contradict each other.
        """
        if not self.examples or explicit_order == "ymd":
            return explicit_order
        evidence = self.find_evidence()
        if explicit_order:
            if evidence and explicit_order not in evidence:
                [(implied_order, example)] = evidence.items()
                reason = f"is not {DATE_ORDER_LABELS[explicit_order]}"
                raise _build_order_error(example, column, reason, implied_order)
            return explicit_order
        if len(evidence) > 1:
            line_number, text = evidence["mdy"]
            reason = f"is day-first, but {quote_value(text)} on line {line_number} is month-first"
            raise _build_order_error(evidence["dmy"], column, reason, "dmy or --date-order mdy")
        if self._is_year_first_plausible():
            raise _build_order_error(
                next(iter(self.examples.values())),
                column,
                "may start or end with its year",
                "ymd, dmy or mdy",
            )
        ambiguous = [example for parts, example in self.examples.items() if parts[0] != parts[1]]
        if ambiguous and not evidence:
            reason = "may be day-first or month-first"
            error = _build_order_error(ambiguous[0], column, reason, "dmy or --date-order mdy")
            error.details["lacks_evidence"] = True  # so another file may supply it
            raise error
        return next(iter(evidence), "dmy")

    def _is_year_first_plausible(self) -> bool:
        """Return whether the last part could be the day and varies more than the first part.

        In an event log, 24-01-05 and 24-01-06 are more likely a day apart than a year apart.
        """
        part1s, part2s, part3s = map(set, zip(*self.examples, strict=True))
        return max(part3s) <= 31 and max(part2s) <= 12 and len(part3s) > len(part1s)


def _build_order_error(
    example: tuple[int, str], column: str, reason: str, suggested_orders: str
) -> InvalidInputError:
    line_number, text = example
    return InvalidInputError(
        f"Line {line_number}: {quote_value(text)} in column {quote_value(column)} {reason}. "
        f"Give the order with --date-order {suggested_orders}.",
        "ambiguous_date",
    )


def is_timestamp_text(texts: pl.Series) -> pl.Series:
    """Return a mask of the lower-case `texts` that look like a date, without parsing them."""
    months = "|".join(MONTH_NUMBERS)
    mask = texts.str.contains(rf"\d[-/. 年]+\d+[-/. 月]+\d|\d{{8}}t\d|({months})[a-z]*\W*\d")
    numbers = texts.cast(pl.Float64, strict=False)
    for ranges in _UNIT_RANGES.values():
        for ends in ranges:
            mask |= numbers.is_between(*ends).fill_null(False)
    return mask
