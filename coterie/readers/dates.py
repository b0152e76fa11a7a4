"""Parsing of a column's cells into UTC timestamps."""

from contextlib import suppress
from datetime import time

import polars as pl
import pyarrow as pa

from coterie.events.coercion import EPOCH_UNITS
from coterie.events.schemas import TIMESTAMP_DTYPE
from coterie.events.validation import build_rejections
from coterie.readers.date_formats import COMPACT_DIGITS, MONTH_NUMBERS, SERIAL_DAYS, DateFormat

_EPOCH_SERIAL_DAY = 25_569  # 1970-01-01 as a spreadsheet day number
_ISO_PROBE_ROWS = 100
_NAIVE_DTYPE = pl.Datetime("us")
# CST, IST and BST are omitted, because each is the abbreviation of several time zones.
_UTC_OFFSET_HOURS = {
    "z": 0,
    "utc": 0,
    "gmt": 0,
    "cet": 1,
    "cest": 2,
    "jst": 9,
    "est": -5,
    "edt": -4,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
}
# `part1` to `part3` are the day, month and year, in the order in which they are written.
_DATETIME_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
    r"(?<part1>[0-9]{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 年]+"
    r"(?<part2>[0-9]{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., 月]+"
    r"(?<part3>[0-9]{4}|[0-9]{1,2})[日.]?"
    r"(?:(?:t|,? (?:at |- )?|:)(?<hour>[0-9]{1,2})[:.](?<minute>[0-5][0-9])"
    r"(?:[:.](?<second>[0-5][0-9])(?:[.,](?<fraction>[0-9]+))?)? ?(?:(?<meridiem>[ap])\.?m\.?)?"
    rf" ?(?<zone>{'|'.join(_UTC_OFFSET_HOURS)})?"
    r" ?(?:(?<sign>[+-])(?<offset_hours>[01]?[0-9])(?::?(?<offset_minutes>[0-5][0-9]))?)?"
    r"(?: \([a-z ]+\))?)?$"
)
_COMPACT_PATTERN = r"^([0-9]{4})([0-9]{2})([0-9]{2})(?:[t ]?([0-9]{2})([0-9]{2})([0-9]{2}))"
# Go writes the zone's name, and possibly a monotonic clock reading, after the offset.
_GO_ZONE_PATTERN = r"(:[0-9.]+ ?[+-][0-9]{2}:?[0-9]{2}) (?:[a-z]{2,5}|[+-][0-9]+)(?: m=\S+)?$"
_CTIME_PATTERN = r"^([a-z]{3} [a-z]{3} [0-9]{1,2}) ([0-9:]{8}(?: \S+)?) ([0-9]{4})$"
_YEARLESS_PATTERN = (
    r"(?i)^(?:\d{1,2}[-/]\d{1,2}|\d{1,2}[- ][a-z]{3,9}|[a-z]{3,9}[- ]\d{1,2}|\d{1,2}月\d{1,2}日)"
    r"(?:,? \d{1,2}:.*)?$"
)


def parse_timestamps(
    cells: pl.Series,
    times_of_day: pl.Series | None,
    date_format: DateFormat,
    rejections: list[pl.DataFrame],
) -> pl.Series:
    """Return `cells` as UTC timestamps. An unparseable cell is null and is added to `rejections`.

    `times_of_day` is a separate time column. It applies where the parsed cell is local midnight.
    """
    timestamps = _parse_cells(cells, date_format)
    # From here on `cells` is used only in messages, and an out-of-range date cannot be formatted.
    cells = cells.to_physical()
    if times_of_day is not None:
        local_times = _clip_years(timestamps).dt.convert_time_zone(date_format.timezone)
        combined = _parse_cells(local_times.dt.strftime("%Y-%m-%d ") + times_of_day, date_format)
        is_midnight = (local_times.dt.time() == time.min).fill_null(False)
        timestamps = combined.zip_with(is_midnight & times_of_day.is_not_null(), timestamps)
        cells = cells.cast(pl.String) + (" " + times_of_day).fill_null("")
    is_invalid = timestamps.is_null() & cells.is_not_null()
    if cells.dtype == pl.String and is_invalid.any():
        is_yearless = is_invalid & cells.str.contains(_YEARLESS_PATTERN)
        message = "timestamp has no year"
        rejections.append(build_rejections(is_yearless, "bad_timestamp", message, cells))
        is_invalid &= ~is_yearless
    rejections.append(
        build_rejections(is_invalid, "bad_timestamp", "timestamp is not a date and time", cells)
    )
    return timestamps.alias("timestamp")


def _parse_cells(cells: pl.Series, date_format: DateFormat) -> pl.Series:
    if isinstance(cells.dtype, pl.Datetime) and cells.dtype.time_zone:
        return cells.dt.convert_time_zone("UTC").cast(TIMESTAMP_DTYPE, strict=False)
    if cells.dtype in (pl.Datetime, pl.Date):
        return _convert_to_utc(cells.cast(_NAIVE_DTYPE, strict=False), date_format.timezone)
    if cells.dtype != pl.String:
        return _parse_numeric(cells.cast(pl.Float64), date_format)
    if (timestamps := _parse_iso(cells, date_format.timezone)) is not None:
        return timestamps
    timestamps = _parse_numeric(cells.cast(pl.Float64, strict=False), date_format)
    if timestamps.null_count() > cells.null_count():
        texts = cells.filter(timestamps.is_null()).drop_nulls().unique()
        parsed = cells.replace_strict(texts, _parse_with_pattern(texts, date_format), default=None)
        timestamps = timestamps.fill_null(parsed.cast(TIMESTAMP_DTYPE))
    return timestamps


def _parse_iso(texts: pl.Series, timezone: str) -> pl.Series | None:
    """Return the parsed `texts`, or None unless all are ISO 8601, all with or without an offset.

    Arrow's cast is thirty times as fast as `_parse_with_pattern`, but fails for the whole array.
    """
    array = texts.to_arrow()
    for arrow_timezone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            # Probe a prefix first, because a cast that fails on every cell is slow.
            array[:_ISO_PROBE_ROWS].cast(pa.timestamp("us", arrow_timezone))
            timestamps = pl.Series(array.cast(pa.timestamp("us", arrow_timezone)))
            return timestamps if arrow_timezone else _convert_to_utc(timestamps, timezone)
    return None


def _parse_numeric(numbers: pl.Series, date_format: DateFormat) -> pl.Series:
    if date_format.unit == COMPACT_DIGITS:
        digits = numbers.cast(pl.Int64, strict=False).cast(pl.String).str.pad_end(14, "0")
        local_times = digits.str.to_datetime("%Y%m%d%H%M%S", time_unit="us", strict=False)
        return _convert_to_utc(local_times, date_format.timezone)
    if date_format.unit == SERIAL_DAYS:
        seconds = ((numbers - _EPOCH_SERIAL_DAY) * 86_400).round()
        local_times = (seconds * 1e6).cast(pl.Int64, strict=False).cast(_NAIVE_DTYPE)
        return _convert_to_utc(local_times, date_format.timezone)
    # As in a request, each value's magnitude selects its epoch unit, because one log may switch
    # from seconds to milliseconds.
    number = pl.lit(numbers)
    microseconds_per_tick = pl.coalesce(
        pl.when(number.abs() < upper_bound).then(tick) for tick, upper_bound in EPOCH_UNITS.values()
    )
    microseconds = (number * microseconds_per_tick).round().cast(pl.Int64, strict=False)
    return pl.select(microseconds.cast(TIMESTAMP_DTYPE)).to_series()


def _parse_with_pattern(texts: pl.Series, date_format: DateFormat) -> pl.Series:
    """Return the UTC timestamps of `texts`, with null where `_DATETIME_PATTERN` does not match."""
    part1, part2, part3 = map(_parse_integer_group, ("part1", "part2", "part3"))
    is_short = (pl.col("part3").str.len_bytes() <= 2) & part1.is_not_null() & part2.is_not_null()
    has_long_first_part = part1.is_not_null() & (pl.col("part1").str.len_bytes() > 2)
    is_year_first = has_long_first_part | (is_short & (date_format.order == "ymd"))
    is_month_first = ~is_year_first & (
        part1.is_null() | (part2.is_not_null() & (date_format.order == "mdy"))
    )
    year = pl.when(is_year_first).then("part1").otherwise("part3")
    century = pl.when(year >= "70").then(pl.lit("19")).otherwise(pl.lit("20"))
    month = pl.when(is_month_first).then("part1").otherwise("part2")
    hour = _parse_integer_group("hour").fill_null(0)
    is_pm = pl.col("meridiem") == "p"
    local_text = pl.format(
        "{}-{}-{} {}:{}:{}.{}",
        pl.when(year.str.len_bytes() == 2).then(century + year).otherwise(year),
        month.str.head(3).replace_strict(MONTH_NUMBERS, default=month.cast(pl.Int64, strict=False)),
        pl.when(is_year_first).then(part3).when(is_month_first).then(part2).otherwise(part1),
        pl.when(is_pm.is_null() | (is_pm & (hour > 12)))
        .then(hour)
        .when(hour <= 12)
        .then(hour % 12 + 12 * is_pm),
        pl.col("minute").fill_null("00"),
        pl.col("second").fill_null("00"),
        pl.col("fraction").fill_null("0").str.head(6),
    )
    unsigned_offset = 60 * _parse_integer_group("offset_hours") + (
        _parse_integer_group("offset_minutes").fill_null(0)
    )
    local_times, offset_minutes = _extract_groups(texts).select(
        local=local_text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False),
        offset=pl.coalesce(
            pl.when(pl.col("sign") == "-").then(-unsigned_offset).otherwise(unsigned_offset),
            pl.col("zone").replace_strict(_UTC_OFFSET_HOURS, default=None, return_dtype=pl.Int64)
            * 60,
        ),
    )
    timestamps = (local_times.cast(pl.Int64) - offset_minutes * 60_000_000).cast(TIMESTAMP_DTYPE)
    return timestamps.fill_null(_convert_to_utc(local_times, date_format.timezone))


def _extract_groups(texts: pl.Series) -> pl.DataFrame:
    """Normalise `texts`, and return a String column for each group of `_DATETIME_PATTERN`."""
    return (
        texts.str.normalize("NFKC")
        .str.to_lowercase()
        .str.replace_all(r"\s+", " ")
        .str.strip_chars(" '")
        .str.replace(_GO_ZONE_PATTERN, "$1")
        .str.replace(_CTIME_PATTERN, "$1 $3 $2")
        .str.replace(_COMPACT_PATTERN, "$1-$2-$3 $4:$5:$6")
        .str.replace(r"^([0-9]{1,2})([a-z]{3})([0-9]{2})", "$1 $2 $3")
        .str.extract_groups(_DATETIME_PATTERN)
        .struct.unnest()
    )


def _parse_integer_group(group: str) -> pl.Expr:
    return pl.col(group).cast(pl.Int64, strict=False)


def _convert_to_utc(local_times: pl.Series, timezone: str) -> pl.Series:
    """Convert naive times in `timezone` to UTC.

    A time that a daylight saving transition repeats or skips gets the offset from before it.
    """
    if timezone == "UTC":
        return local_times.cast(TIMESTAMP_DTYPE)
    local_times = _clip_years(local_times)

    def apply_timezone(times: pl.Expr) -> pl.Expr:
        aware = times.dt.replace_time_zone(timezone, ambiguous="earliest", non_existent="null")
        return aware.dt.convert_time_zone("UTC")

    timestamps = pl.select(apply_timezone(pl.lit(local_times))).to_series()
    if timestamps.null_count() > local_times.null_count():
        day = pl.duration(hours=24)
        timestamps = timestamps.fill_null(
            pl.select(apply_timezone(pl.lit(local_times) - day) + day).to_series()
        )
    return timestamps


def _clip_years(timestamps: pl.Series) -> pl.Series:
    """Clip to the years 1970 to 6500, in which time zone conversion works.

    A clipped timestamp is still outside the valid range, so validation rejects it.
    """
    return timestamps.cast(pl.Int64).clip(0, 2**57).cast(timestamps.dtype)
