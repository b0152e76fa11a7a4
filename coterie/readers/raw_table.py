"""A file's unparsed cells, in chunks that fit in memory and can be read repeatedly."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

import polars as pl

from coterie.common.errors import TooLargeError
from coterie.common.limits import MAX_COLUMNS
from coterie.readers.cells import convert_to_sample_text
from coterie.readers.options import FileFormat

MAX_CHUNK_ROWS = 500_000
MAX_CHUNK_CELLS = 500_000  # for cells that are Python objects; about 40 MB
# The sample is this many runs of adjacent rows, spread over the file.
SAMPLE_RUN_COUNT, SAMPLE_ROWS = 5, 5_000
_MAX_UNCOMPRESSED_COLUMNS = 16  # wider tables are mostly nulls, so compression is worth its time
# Databases and spreadsheets write these for an empty cell. "NA" and "None" can be ids.
_NULL_MARKERS = ["", "NULL", "\\N", "#N/A"]

# Every chunk has these two metadata columns. A sanitised column name cannot contain a NUL.
LINE_COLUMN = "\0line"
ERROR_COLUMN = "\0error"  # why the row could not be split into cells, or null
METADATA_SCHEMA = pl.Schema({LINE_COLUMN: pl.Int64(), ERROR_COLUMN: pl.String()})


@dataclass(frozen=True)
class RawTable:
    format: FileFormat
    columns: list[str]
    row_count: int
    notes: list[str]  # describe to the user how the file was read
    # Takes column names, and yields chunks with those columns and the metadata columns.
    iter_chunks: Callable[[Sequence[str]], Iterator[pl.DataFrame]]
    iter_sample_runs: Callable[[], Iterator[pl.DataFrame]]  # a run may lack some columns
    # For JSON: yields each record with its line number.
    iter_records: Callable[[], Iterator[tuple[int, object]]] | None = None
    line_prefix: str = ""  # for JSON: starts the columns that come from a record's array of lines

    @cached_property
    def sample(self) -> pl.DataFrame:
        """At most `SAMPLE_ROWS` rows, in file order, with every column as text."""
        empty = pl.Schema(dict.fromkeys(self.columns, pl.String())).to_frame()
        runs = (
            pl.DataFrame([convert_to_sample_text(cells) for cells in run if cells.name in empty])
            for run in self.iter_sample_runs()
        )
        return pl.concat([empty, *runs], how="diagonal")


def check_column_count(column_count: int) -> None:
    """Raise TooLargeError if `column_count` exceeds `MAX_COLUMNS`."""
    if column_count > MAX_COLUMNS:
        raise TooLargeError(
            f"The file has more than {MAX_COLUMNS:,} columns. Export fewer of them."
        )


def add_metadata_columns(chunk: pl.DataFrame, first_line_number: int) -> pl.DataFrame:
    """Return `chunk` with consecutive line numbers and no parse errors."""
    return chunk.with_columns(
        pl.int_range(first_line_number, first_line_number + chunk.height).alias(LINE_COLUMN),
        pl.lit(None, pl.String).alias(ERROR_COLUMN),
    )


def clean_cells(chunk: pl.DataFrame) -> pl.DataFrame:
    """Return `chunk` with strings stripped, null markers replaced by null, and no empty rows."""
    return (
        chunk.with_columns(pl.col(pl.String).str.strip_chars())
        .with_columns(pl.col(pl.String).replace(_NULL_MARKERS, None))
        .filter(pl.any_horizontal(pl.exclude(LINE_COLUMN).is_not_null()))
    )


def spool_chunks(
    file_format: FileFormat, chunks: Iterable[pl.DataFrame], notes: list[str], temp_directory: Path
) -> RawTable:
    """Write `chunks` under `temp_directory`, and return a table that reads them back.

    The chunks may differ in their columns and dtypes. A column that a chunk lacks is read as null.
    """
    directory = Path(mkdtemp(dir=temp_directory))
    columns_by_path: dict[Path, set[str]] = {}
    names: dict[str, None] = {}  # used as an ordered set
    row_count = 0
    for chunk in chunks:
        names |= dict.fromkeys(name for name in chunk.columns if name not in METADATA_SCHEMA)
        check_column_count(len(names))
        if chunk.height:
            path = directory / f"{len(columns_by_path)}.arrow"
            chunk.write_ipc(
                path,
                compression="lz4" if chunk.width > _MAX_UNCOMPRESSED_COLUMNS else "uncompressed",
            )
            columns_by_path[path] = set(chunk.columns)
            row_count += chunk.height

    def iter_chunks(columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        for path, stored_columns in columns_by_path.items():
            selected = (
                pl.col(name) if name in stored_columns else pl.lit(None, pl.String).alias(name)
                for name in set(columns)
            )
            yield pl.scan_ipc(path, glob=False).select(*METADATA_SCHEMA, *selected).collect()

    def iter_sample_runs() -> Iterator[pl.DataFrame]:
        paths = list(columns_by_path)
        paths = paths[:: -(-len(paths) // SAMPLE_RUN_COUNT) or 1]
        for path in paths:
            yield pl.scan_ipc(path, glob=False).head(SAMPLE_ROWS // len(paths)).collect()

    return RawTable(file_format, list(names), row_count, notes, iter_chunks, iter_sample_runs)
