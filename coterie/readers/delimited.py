"""Reader for delimited text. Polars parses well-formed blocks; the rest is parsed line by line."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.readers.decoding import iter_text_blocks
from coterie.readers.headers import HEADER_SEARCH_ROWS, deduplicate_names, find_header
from coterie.readers.options import ReadOptions
from coterie.readers.raw_table import (
    MAX_CHUNK_CELLS,
    METADATA_SCHEMA,
    RawTable,
    add_metadata_columns,
    check_column_count,
    clean_cells,
    spool_chunks,
)

_MAX_RECORD_LINES = 10_000  # a quote that is still open after this many lines is unbalanced
_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
# Polars and the csv module take one character, so "::" is replaced by the ASCII unit separator.
_DOUBLE_COLON = "\x1f"
# A Markdown code fence, or the rule below the header of a Markdown table.
_MARKDOWN_LINE = re.compile(r"^(?:```\w*|\|?(?: ?:?-{3,}:? ?\|)+(?: ?:?-{3,}:?)?) *$", re.M)


def read_delimited(
    path: Path, encoding: str, options: ReadOptions, temp_directory: Path
) -> RawTable:
    """Detect the separator and the header, and return the rows spooled to `temp_directory`."""
    blocks = iter_text_blocks(path, encoding)
    first_block = next(blocks, "")
    if "```" in first_block[:1_000] or "---" in first_block[:10_000]:
        first_block = _MARKDOWN_LINE.sub("", first_block)
        blocks = (_MARKDOWN_LINE.sub("", block) for block in blocks)
    separator_names = _SEPARATOR_NAMES
    first_lines = list(filter(None, first_block[:10_000].split("\n")[:-1]))
    if (
        first_lines
        and all("::" in line for line in first_lines)
        and not re.search("[,;\t]", first_lines[0].partition("::")[0])
    ):
        first_block = first_block.replace("::", _DOUBLE_COLON)
        blocks = (block.replace("::", _DOUBLE_COLON) for block in blocks)
        separator_names = {_DOUBLE_COLON: "double colons"}
    *lines, _ = first_block.split("\n", 2 * HEADER_SEARCH_ROWS)
    head = lines[:HEADER_SEARCH_ROWS]
    # Spaces also occur inside titles and names, so the space is only a fallback separator.
    candidates = [char for char in separator_names if char != " " and char in "".join(head)]
    headers = {
        candidate: find_header([_split_leniently(line, candidate) for line in head], options)
        for candidate in candidates or [" " if options.kind == "events" else ","]
    }
    separator = max(headers, key=lambda candidate: headers[candidate][0])
    score, header_index = headers[separator]
    if options.columns and any(head) and not score.is_complete:
        raise InvalidInputError(
            f"The column list names {len(options.columns)} columns, but no line at the top of the "
            "file has that many. Name each column in --columns, in order.",
            "bad_columns",
        )
    if options.columns:
        names = deduplicate_names(options.columns)
    else:
        header, header_index = _parse_header(lines, header_index, separator)
        names = deduplicate_names(header)
    if not names:
        return spool_chunks("text", [], [], temp_directory)
    check_column_count(len(names))
    notes = [f"{encoding} text separated by {separator_names[separator]}"]
    if header_index > 0:
        notes.append(f"the header is on line {header_index + 1}")
    data_blocks = chain([first_block.split("\n", header_index + 1)[-1]], blocks)
    chunks = _iter_chunks(data_blocks, header_index + 2, separator, names, notes)
    return spool_chunks("text", map(clean_cells, chunks), notes, temp_directory)


def _parse_header(lines: list[str], start: int, separator: str) -> tuple[list[str], int]:
    """Return the header's cells and its last line's index; a quoted name may span lines."""
    if start < 0:
        return [], start
    cells, end = _parse_record(lines, start, len(lines), separator)
    if cells is None:
        cells, end = _split_leniently(lines[start], separator), start + 1
    while cells and not cells[-1].strip():
        cells.pop()
    return cells, end - 1


def _iter_chunks(
    blocks: Iterator[str], line_number: int, separator: str, names: list[str], notes: list[str]
) -> Iterator[pl.DataFrame]:
    """Yield the rows of `blocks`, which start at `line_number`, and append to `notes` at the end.

    The first chunk is empty, so that a file without rows still has columns.
    """
    cell_schema = pl.Schema(dict.fromkeys(names, pl.String()))
    chunk_schema = pl.Schema({**METADATA_SCHEMA, **cell_schema})
    yield chunk_schema.to_frame()
    escaped = re.escape(separator)
    cell_pattern = f'(?:"(?:[^"\\n]|"")*"|[^"\\n{escaped}]*)'
    # Matches a block that has exactly one complete row on each line.
    block_pattern = f"^(?:{cell_pattern}(?:{escaped}{cell_pattern}){{{len(names) - 1}}}\\n)+$"
    pending_lines: list[str] = []  # between blocks, the lines of an unterminated record
    short_line_numbers: list[int] = []
    for block in chain(filter(None, blocks), [""]):  # the empty block marks the end of the file
        if (
            not pending_lines
            and separator != " "
            and pl.Series([block]).str.contains(block_pattern).item()
        ):
            # A dummy first row stops Polars from skipping a blank first line.
            data = f"{separator * (len(names) - 1)}\n{block}".encode()
            chunk = pl.read_csv(data, separator=separator, schema=cell_schema, has_header=False)[1:]
            if chunk.height == block.count("\n"):
                yield add_metadata_columns(chunk, line_number)
                line_number += chunk.height
                continue
        pending_lines += block.split("\n")[:-1]
        records = _iter_records(pending_lines, separator, len(names), is_final=not block)
        consumed_count = 0
        while batch := list(islice(records, MAX_CHUNK_CELLS // len(chunk_schema))):
            rows = [
                _build_row(line_number + start, cells, len(names), short_line_numbers)
                for start, _, cells in batch
            ]
            yield pl.DataFrame(rows, schema=chunk_schema, orient="row")
            consumed_count = batch[-1][1]
        if not any(islice(pending_lines, consumed_count, None)):
            consumed_count = len(pending_lines)
        line_number += consumed_count
        del pending_lines[:consumed_count]
    if short_line_numbers:
        notes.append(
            f"some lines, such as line {short_line_numbers[0]}, have too few cells: "
            "the missing cells are empty"
        )


def _iter_records(
    lines: list[str], separator: str, column_count: int, is_final: bool
) -> Iterator[tuple[int, int, list[str] | None]]:
    """Yield each record's start index, exclusive end index and cells (None if badly quoted).

    Unless `is_final`, stop before a record that may continue in the next block.
    """
    start = scanned_until = 0
    while start < len(lines):
        if not lines[start]:
            start += 1
            continue
        # Lines that a failed record already scanned are parsed singly, to avoid quadratic time.
        max_lines = 1 if start < scanned_until else _MAX_RECORD_LINES
        cells, end = _parse_record(lines, start, start + max_lines, separator)
        if cells is None and end == len(lines) and not is_final:
            return
        if cells is None or (
            end > start + 1 and (len(cells) < column_count or any(cells[column_count:]))
        ):
            # An unbalanced quote rejects at most its own line, never the following lines.
            scanned_until, end = max(scanned_until, end - 1), start + 1
            lenient_cells = _split_leniently(lines[start], separator)
            cells = lenient_cells if len(lenient_cells) >= column_count else None
        yield start, end, cells
        start = end


def _parse_record(
    lines: Sequence[str], start: int, stop: int, separator: str
) -> tuple[list[str] | None, int]:
    """Return the cells of the first record in `lines[start:stop]`, and its exclusive end index.

    The cells are None if the record's quoting is invalid.
    """
    if '"' not in lines[start] and separator != " ":
        return lines[start].split(separator), start + 1
    record_lines = (lines[index] + "\n" for index in range(start, min(stop, len(lines))))
    reader = csv.reader(record_lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), start + reader.line_num
    except csv.Error:
        return None, start + reader.line_num


def _split_leniently(line: str, separator: str) -> list[str]:
    """Return the cells of a single line, tolerating invalid quoting."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:  # a cell exceeds the csv module's field size limit
        return []


def _build_row(
    line_number: int, cells: list[str] | None, column_count: int, short_line_numbers: list[int]
) -> list[object]:
    """Return the line number, the parse error or None, and exactly `column_count` cells.

    The number of the first line with too few cells is appended to `short_line_numbers`.
    """
    if cells is None:
        return [line_number, "a quote is not closed, or a cell is too long", *[None] * column_count]
    if any(cell.strip() for cell in cells[column_count:]):
        error = (
            f"the line has {len(cells)} cells, not {column_count}; "
            "quote text that contains a separator"
        )
        return [line_number, error, *[None] * column_count]
    if 1 < len(cells) < column_count and not short_line_numbers:
        short_line_numbers.append(line_number)
    return [line_number, None, *cells[:column_count], *[None] * (column_count - len(cells))]
