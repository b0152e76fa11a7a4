"""Detection of a file's format from its content, and the reader for Parquet and data frames."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.readers.containers import (
    GZIP_SIGNATURE,
    ZIP_SIGNATURE,
    decompress_gzip,
    list_data_files,
    read_signature,
)
from coterie.readers.decoding import detect_encoding, iter_text_blocks
from coterie.readers.delimited import read_delimited
from coterie.readers.headers import deduplicate_names
from coterie.readers.json_records import JSON_START, read_json
from coterie.readers.options import FileFormat, ReadOptions
from coterie.readers.raw_table import (
    MAX_CHUNK_ROWS,
    SAMPLE_ROWS,
    SAMPLE_RUN_COUNT,
    RawTable,
    add_metadata_columns,
    check_column_count,
)
from coterie.readers.workbook import read_workbook

# File signatures.
_PARQUET, _LEGACY_EXCEL = b"PAR1", b"\xd0\xcf\x11\xe0"
T = TypeVar("T")


def open_raw_table(path: Path, options: ReadOptions, temp_directory: Path) -> RawTable:
    """Return the cells of the file at `path`. `temp_directory` must outlive the result.

    Raise InvalidInputError if the file is unreadable, or TooLargeError if it exceeds a limit.
    """
    path, *other_paths = list_data_files(path, temp_directory)
    if other_paths:
        raise InvalidInputError(
            f"The archive contains several files, such as {path.name} and {other_paths[0].name}. "
            "Unzip it first.",
            "bad_file",
        )
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if read_signature(path).startswith(GZIP_SIGNATURE):
        path = decompress_gzip(path, temp_directory)
    signature = read_signature(path)
    if signature == _PARQUET:
        return wrap_frame("parquet", pl.scan_parquet(path, glob=False), options)
    if signature in (ZIP_SIGNATURE, _LEGACY_EXCEL):
        return read_workbook(path, options, temp_directory)
    encoding = options.encoding or detect_encoding(path)
    first_block = next(iter_text_blocks(path, encoding, whole_lines=False), "")
    has_jsonl_suffix = suffix in (".jsonl", ".ndjson")
    if JSON_START.match(first_block) or has_jsonl_suffix or suffix == ".json":
        return read_json(
            path, encoding, first_block, has_jsonl_suffix, options.kind, temp_directory
        )
    return read_delimited(path, encoding, options, temp_directory)


def wrap_frame(file_format: FileFormat, frame: pl.LazyFrame, options: ReadOptions) -> RawTable:
    """Return a table that reads `frame` in place. Line numbers are 1-based row numbers."""
    frame_names = _translate_read_errors(frame.collect_schema).names()
    check_column_count(len(frame_names))
    if options.columns and len(options.columns) != len(frame_names):
        raise InvalidInputError(
            f"The column list names {len(options.columns)} columns, but there are "
            f"{len(frame_names)}; name each one in --columns.",
            "bad_columns",
        )
    names = deduplicate_names(options.columns or frame_names)
    row_count = _translate_read_errors(frame.select(pl.len()).collect).item()

    def iter_chunks(columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        selected = frame.select(pl.nth(names.index(name)).alias(name) for name in set(columns))
        for start in range(0, row_count, MAX_CHUNK_ROWS):
            chunk = _translate_read_errors(selected.slice(start, MAX_CHUNK_ROWS).collect)
            yield add_metadata_columns(chunk, start + 1)

    def iter_sample_runs() -> Iterator[pl.DataFrame]:
        renamed = frame.select(pl.nth(index).alias(name) for index, name in enumerate(names))
        run_count = SAMPLE_RUN_COUNT if row_count > SAMPLE_ROWS else 1
        for index in range(run_count):
            run = renamed.slice(index * row_count // run_count, SAMPLE_ROWS // run_count)
            yield _translate_read_errors(run.collect)

    return RawTable(file_format, names, row_count, [], iter_chunks, iter_sample_runs)


def _translate_read_errors(read: Callable[[], T]) -> T:
    """Return `read()`, and raise a Polars or I/O error as InvalidInputError."""
    try:
        return read()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InvalidInputError(
            f"The Parquet file is corrupt or truncated ({error}).", "bad_file"
        ) from None
