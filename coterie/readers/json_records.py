"""Streaming readers for JSON Lines, and for JSON documents that contain an array of records."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.common.limits import MAX_LINE_LENGTH
from coterie.events.validation import quote_value
from coterie.readers.cells import build_column_from_cells
from coterie.readers.decoding import iter_text_blocks
from coterie.readers.headers import sanitize_column_name
from coterie.readers.options import FileKind
from coterie.readers.raw_table import (
    ERROR_COLUMN,
    LINE_COLUMN,
    MAX_CHUNK_CELLS,
    METADATA_SCHEMA,
    RawTable,
    check_column_count,
    spool_chunks,
)

JSON_START = re.compile(r'\s*(\{\s*["}]|\[\s*[\[\]{"\d])')  # matches the start of a JSON file

_DECODER = json.JSONDecoder(strict=False)
_JSON_LINES_START = re.compile(r"\s*\{.*\}[ \t]*\n\s*\{")
# An envelope is an object that has the array of records under a known key, or under its first key.
_KNOWN_ENVELOPE = re.compile(
    r'"(?:events|items|users|data|records|rows|results|products|customers|orders)"\s*:\s*\[', re.I
)
_ANY_ENVELOPE = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*\[')
_ARRAY_START = re.compile(r"\s*\[")
_ELEMENT_SEPARATOR = re.compile(r"[\s,]*")
# The flattened name of an event's or order's array of lines.
_LINES_NAME = re.compile(r"(?:^|\.)(?:(?:line|order)_?)?(?:items|lines|products)$", re.I)
_MAX_FLATTEN_DEPTH = 3  # the depth of "context.traits.email"


def read_json(
    path: Path,
    encoding: str,
    first_block: str,
    has_jsonl_suffix: bool,
    kind: FileKind,
    temp_directory: Path,
) -> RawTable:
    """Return the file's records, with nested keys joined by dots, spooled to `temp_directory`.

    If `has_jsonl_suffix`, a single object that contains an array is a record, not an envelope.
    An event with an array of lines becomes one row for each line, all with its line number.
    """
    array_start = _ARRAY_START.match(first_block)
    if not (array_start or has_jsonl_suffix or _JSON_LINES_START.match(first_block)):
        array_start = _KNOWN_ENVELOPE.search(first_block) or _ANY_ENVELOPE.match(first_block)

    def iter_records() -> Iterator[tuple[int, object]]:
        blocks = iter_text_blocks(path, encoding, whole_lines=array_start is None)
        if array_start is None:
            return _iter_line_records(blocks)
        return _iter_array_records(blocks, array_start.end())

    lines_names: list[str] = []
    chunks = _iter_chunks(iter_records(), lines_names if kind == "events" else None)
    notes = ["a line number is the record's position in the array, from 1"] if array_start else []
    table = spool_chunks("json" if array_start else "jsonl", chunks, notes, temp_directory)
    line_prefix = f"{lines_names[0]}." if lines_names else ""
    return replace(table, iter_records=iter_records, line_prefix=line_prefix)


def _iter_line_records(blocks: Iterator[str]) -> Iterator[tuple[int, object]]:
    """Yield the number of each non-blank line, and its value or its decoding exception."""
    lines = chain.from_iterable(block.split("\n")[:-1] for block in blocks)
    for line_number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield line_number, _DECODER.decode(line.rstrip().removesuffix(","))
            except (ValueError, RecursionError) as error:
                yield line_number, error


def _iter_array_records(blocks: Iterator[str], offset: int) -> Iterator[tuple[int, object]]:
    """Yield the 1-based number and the value of each array element, starting at `offset`.

    Streaming JSON libraries are not used, because they reject a whole file for one NaN.
    """
    buffer = ""
    for record_number in count(1):
        while len(buffer) - offset <= MAX_LINE_LENGTH and (block := next(blocks, "")):
            buffer, offset = (buffer[offset:] + block, 0) if buffer else (block, offset)
        offset = _ELEMENT_SEPARATOR.match(buffer, offset).end()  # type: ignore[union-attr]
        if buffer.startswith("]", offset):
            if re.match(r"[\s,}]*[\[{]", buffer[offset + 1 :]):
                raise InvalidInputError(
                    "The file contains more than one JSON document. Split it.", "bad_json"
                )
            return
        try:
            record, offset = _DECODER.raw_decode(buffer, offset)
        except (ValueError, RecursionError):
            raise InvalidInputError(
                f"Record {record_number} is not valid JSON, or is truncated: "
                f"{quote_value(buffer[offset:])}.",
                "bad_json",
            ) from None
        yield record_number, record


def _iter_chunks(
    records: Iterator[tuple[int, object]], lines_names: list[str] | None
) -> Iterator[pl.DataFrame]:
    """Yield the flattened `records`. Their lines are expanded unless `lines_names` is None."""
    rows: list[dict[str, Any]] = []
    names: dict[str, Any] = dict.fromkeys(METADATA_SCHEMA)  # used as an ordered set
    for line_number, record in records:
        if isinstance(record, dict):
            row = _flatten_record(record, "", _MAX_FLATTEN_DEPTH)
        elif isinstance(record, list | Exception):
            row = {ERROR_COLUMN: "the record is not a valid JSON object"}
        else:
            row = {"id": record}  # the file is a list of ids
        row[LINE_COLUMN] = line_number
        has_arrays = list in map(type, row.values())
        for line in (
            _expand_lines(row, lines_names) if has_arrays and lines_names is not None else (row,)
        ):
            rows.append(line)
            names.update(line)
        if len(rows) * len(names) >= MAX_CHUNK_CELLS:
            yield _build_chunk(rows, list(names))
            rows = []
    yield _build_chunk(rows, list(names))


def _expand_lines(row: dict[str, Any], lines_names: list[str]) -> list[dict[str, Any]]:
    """Return `row` once for each of its lines, with arrays of key-value pairs as columns.

    The name of the first array of lines in a file is appended to `lines_names`, and no array with
    another name is expanded.
    """
    lines: list[dict[str, Any]] = []
    for name, elements in list(row.items()):
        if type(elements) is not list or set(map(type, elements)) - {dict}:
            continue
        if _LINES_NAME.search(name) and lines_names in ([], [name]):
            lines_names[:] = [name] if elements else lines_names
            lines = [_flatten_record(line, f"{name}.", 2) for line in row.pop(name)]
        elif elements and all(element.keys() == {"key", "value"} for element in elements):
            for pair in row.pop(name):
                value = pair["value"]
                if isinstance(value, dict):  # BigQuery has one entry for each possible type
                    value = next((entry for entry in value.values() if entry is not None), None)
                row[f"{name}.{sanitize_column_name(str(pair['key']))}"] = value
    return [row | line for line in lines] or [row]


def _flatten_record(record: dict[str, Any], prefix: str, max_depth: int) -> dict[str, Any]:
    if not prefix and dict not in map(type, record.values()) and _is_sanitized(tuple(record)):
        return record
    row: dict[str, Any] = {}
    for key, value in record.items():
        name = prefix + sanitize_column_name(key)
        if isinstance(value, dict) and max_depth > 1:
            row |= _flatten_record(value, f"{name}.", max_depth - 1)
        else:
            row[name] = value
    return row


@lru_cache(maxsize=64)
def _is_sanitized(keys: tuple[str, ...]) -> bool:
    return all(key == sanitize_column_name(key) for key in keys)


def _build_chunk(rows: list[dict[str, Any]], names: list[str]) -> pl.DataFrame:
    """Return `rows` as a frame. `names` starts with `LINE_COLUMN` and `ERROR_COLUMN`."""
    check_column_count(len(names) - len(METADATA_SCHEMA))
    line_numbers = pl.Series(LINE_COLUMN, [row[LINE_COLUMN] for row in rows], pl.Int64)
    columns = (
        build_column_from_cells(name, [row.get(name) for row in rows]) for name in names[1:] if name
    )
    return pl.DataFrame([line_numbers, *columns])
