"""Reader for Excel and OpenDocument workbooks."""

import zipfile
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import polars as pl
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    SheetVisibleEnum,
)

from coterie.common.errors import InvalidInputError, TooLargeError
from coterie.common.limits import MAX_WORKBOOK_BYTES
from coterie.events.coercion import convert_to_text
from coterie.events.validation import quote_value
from coterie.readers.cells import build_column_from_cells
from coterie.readers.headers import HEADER_SEARCH_ROWS, deduplicate_names, find_header
from coterie.readers.options import ReadOptions
from coterie.readers.raw_table import (
    MAX_CHUNK_CELLS,
    RawTable,
    add_metadata_columns,
    check_column_count,
    clean_cells,
    spool_chunks,
)


def read_workbook(path: Path, options: ReadOptions, temp_directory: Path) -> RawTable:
    """Select one sheet, and return its rows spooled to `temp_directory`."""
    try:
        _check_uncompressed_size(path)
        # With a path, calamine would detect the format from the suffix, which an upload may lack.
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheet, head, header_index = _select_sheet(workbook, options)
            chunks = _iter_chunks(sheet, head, header_index, options) if head else ()
            return spool_chunks(
                "excel", chunks, [f"sheet {quote_value(sheet.name)}"], temp_directory
            )
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InvalidInputError(
            f"The file is not a readable workbook ({error}). Save it again, without a password.",
            "bad_file",
        ) from None


def _check_uncompressed_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
    if size > MAX_WORKBOOK_BYTES:
        raise TooLargeError(
            f"The workbook decompresses to over {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV."
        )


def _select_sheet(
    workbook: CalamineWorkbook, options: ReadOptions
) -> tuple[CalamineSheet, list[list[str]], int]:
    """Return the sheet with the best header, its first rows as text, and the header's row index.

    Only `options.sheet`, or else the visible sheets, are considered. Raise InvalidInputError if
    there is no such sheet, or if several have all the required columns.
    """
    names = [
        metadata.name
        for metadata in workbook.sheets_metadata
        if metadata.visible == SheetVisibleEnum.Visible
    ]
    if options.sheet is not None:
        requested_name = options.sheet.strip().casefold()
        names = [name for name in workbook.sheet_names if name.strip().casefold() == requested_name]
    candidates = []
    for name in names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        check_column_count(sheet.width)
        rows = islice(sheet.iter_rows(), HEADER_SEARCH_ROWS) if sheet.height else ()
        head = [[convert_to_text(cell).strip() for cell in row] for row in rows]
        score, header_index = find_header(head, options)
        candidates.append((score, name, head, header_index))
    complete_names = [name for score, name, _, _ in candidates if score.is_complete]
    if len(complete_names) > 1 or not candidates:
        choices = ", ".join(map(quote_value, complete_names or workbook.sheet_names))
        raise InvalidInputError(
            f"The workbook has the sheets {choices}. Choose one with --sheet.", "ambiguous_sheet"
        )
    _, name, head, header_index = max(candidates, key=lambda candidate: candidate[0])
    if sheet.name != name:  # only the last sheet is still in memory
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
    return sheet, head, header_index


def _iter_chunks(
    sheet: CalamineSheet, head: list[list[str]], header_index: int, options: ReadOptions
) -> Iterator[pl.DataFrame]:
    """Yield the rows below the header. A sheet without such rows yields one empty chunk."""
    names = deduplicate_names(options.columns or head[header_index])
    if len(names) != len(head[0]):
        raise InvalidInputError(
            f"The column list names {len(names)} columns, but the sheet has {len(head[0])}; "
            "name each one in --columns.",
            "bad_columns",
        )
    rows = islice(sheet.iter_rows(preserve_errors=True, empty_as_none=True), header_index + 1, None)
    chunk_size = MAX_CHUNK_CELLS // len(names)
    for line_number in count(header_index + 2, chunk_size):
        batch = list(islice(rows, chunk_size))
        columns = [
            build_column_from_cells(name, [_get_cell_value(row[index]) for row in batch])
            for index, name in enumerate(names)
        ]
        yield clean_cells(add_metadata_columns(pl.DataFrame(columns), line_number))
        if len(batch) < chunk_size:
            return


def _get_cell_value(cell: object) -> object:
    """Return a formula error as its text, such as #DIV/0!, so that it is not treated as empty."""
    return cell.value if isinstance(cell, CellError) else cell
