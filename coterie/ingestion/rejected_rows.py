"""The CSV file of an import's rejected rows: line number, error, and the original cells."""

from pathlib import Path

import polars as pl

from coterie.common.errors import NotFoundError
from coterie.common.table_export import escape_formulas
from coterie.context import AppContext
from coterie.events.schemas import ValidatedBatch
from coterie.readers import TableReader

REJECTED_ROWS_FILE = "rejected.csv"
MAX_CAUSES = 10


class RejectedRowCollector:
    """Collects rejections on disk, because one wrong column can reject every row of a file."""

    def __init__(self, temp_directory: Path) -> None:
        self.row_count = 0
        self.guest_count = 0  # order lines without a user, which are not errors
        self.causes: list[str] = []  # the first MAX_CAUSES error messages
        self._temp_directory = temp_directory

    def add_batch(self, batch: ValidatedBatch) -> None:
        self.guest_count += batch.guest_count
        if batch.rejected.is_empty():
            return
        examples = batch.rejected.head(MAX_CAUSES - len(self.causes)).select("position", "message")
        self.causes += [f"line {line}: {message}" for line, message in examples.iter_rows()]
        self.row_count += len(batch.rejected)
        batch.rejected.rename({"position": "line"}).write_parquet(
            self._temp_directory / f"rejected-{self.row_count:012}.parquet"
        )

    def scan_rows(self) -> pl.LazyFrame:
        """Return the (line, code, message) rows in file order. `row_count` must be positive."""
        return pl.scan_parquet(sorted(self._temp_directory.glob("rejected-*.parquet")), glob=False)

    def store_csv(self, context: AppContext, import_id: int, table: TableReader) -> None:
        """Join the rejections with their cells in `table`, and put the CSV file in storage."""
        directory = self._temp_directory / "rejects"
        directory.mkdir()
        with (directory / REJECTED_ROWS_FILE).open("wb") as file:
            for lines, cells in table.iter_raw_cells():
                is_in_chunk = pl.col("line").is_between(lines[0], lines[-1])
                errors = self.scan_rows().filter(is_in_chunk).collect()
                rows = cells[lines.search_sorted(errors["line"])]
                rows.columns = [
                    f"file: {name}" if name in errors.columns else name for name in rows.columns
                ]
                escape_formulas(errors.hstack(rows)).write_csv(file, include_header=not file.tell())
        context.storage.put_directory(directory, get_rejected_rows_directory(import_id))


def fetch_rejected_rows_file(context: AppContext, import_id: int, download_directory: Path) -> Path:
    """Return a local path to the import's CSV file, or raise NotFoundError."""
    name = get_rejected_rows_directory(import_id)
    path = context.storage.fetch_directory(name, download_directory) / REJECTED_ROWS_FILE
    if not path.exists():
        raise NotFoundError(
            f"import {import_id} has no rejected rows, or they expired after a week", "no_rejects"
        )
    return path


def get_rejected_rows_directory(import_id: int) -> str:
    """Return the name of the import's directory in storage."""
    return f"rejects/{import_id}"
