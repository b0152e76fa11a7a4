"""Opens files, directories and archives together, so that all are checked before any is stored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from coterie.common.errors import CoterieError, InvalidInputError
from coterie.readers.containers import list_data_files
from coterie.readers.file_kinds import check_is_events, detect_table_kind
from coterie.readers.formats import open_raw_table
from coterie.readers.options import ReadOptions
from coterie.readers.order_join import join_order_lines, map_order_lines, map_orders
from coterie.readers.raw_table import RawTable
from coterie.readers.table import TableReader


@dataclass(frozen=True)
class OpenedFile:
    paths: tuple[Path, ...]  # one file, or a file of orders and the file of their lines
    reader: TableReader

    @property
    def name(self) -> str:
        return _format_names(self.paths)


@dataclass(frozen=True)
class _Source:
    paths: tuple[Path, ...]
    table: RawTable
    options: ReadOptions


def open_table(path: Path, options: ReadOptions, temp_directory: Path) -> TableReader:
    """Scan the file at `path` and return its reader. `temp_directory` must outlive the reader.

    Raise InvalidInputError if the file is unreadable or ambiguous, or TooLargeError if it exceeds
    a limit.
    """
    first, *others = open_files([path], options, temp_directory)
    if others:
        raise InvalidInputError(
            f"{path.name} contains {len(others) + 1} files, such as {first.name} and "
            f"{others[0].name}. Import them one at a time, or all with `coterie import`.",
            "bad_file",
        )
    return first.reader


def open_files(
    paths: Sequence[Path], options: ReadOptions, temp_directory: Path
) -> list[OpenedFile]:
    """Scan the files in `paths`, and those inside directories and zip archives, in order.

    A file of order lines is joined to its orders. A file whose dates are ambiguous takes the date
    order of the files that have the same columns. Raise as `open_table` does.
    """
    temp_directory.mkdir(parents=True, exist_ok=True)
    files = [file for path in paths for file in list_data_files(path, temp_directory)]
    sources = []
    for file in files:
        with _name_errors([file], len(files)):
            sources.append(_Source((file,), open_raw_table(file, options, temp_directory), options))
    if options.kind == "events" and len(sources) > 1:
        sources = _join_sources(sources, options, temp_directory)

    readers: dict[int, TableReader] = {}
    date_errors: dict[int, InvalidInputError] = {}
    for index, source in enumerate(sources):
        try:
            with _name_errors(source.paths, len(files)):
                if options.kind == "events":
                    check_is_events(source.table, source.options)
                readers[index] = TableReader(source.table, source.options)
        except InvalidInputError as error:
            if error.code != "ambiguous_date" or not error.details.get("lacks_evidence"):
                raise
            date_errors[index] = error
    for index, date_error in date_errors.items():
        source = sources[index]
        orders = {
            reader.proven_date_order
            for other_index, reader in readers.items()
            if sources[other_index].table.columns == source.table.columns
        } - {None}
        if len(orders) != 1:
            raise date_error
        with _name_errors(source.paths, len(files)):
            dated_options = source.options.model_copy(update={"date_order": orders.pop()})
            readers[index] = TableReader(source.table, dated_options)
    return [OpenedFile(source.paths, readers[index]) for index, source in enumerate(sources)]


def _join_sources(
    sources: list[_Source], options: ReadOptions, temp_directory: Path
) -> list[_Source]:
    """Return `sources` with a file of lines and the file of its orders replaced by their join."""
    lines, orders = [], []
    for source in sources:
        with _name_errors(source.paths, len(sources)):
            if map_order_lines(source.table, options):
                lines.append(source)
            elif map_orders(source.table, options) and detect_table_kind(source.table) == "events":
                orders.append(source)
    if not lines or not orders:
        return sources
    paths = tuple(path for source in (*orders, *lines) for path in source.paths)
    if len(paths) > 2:
        raise InvalidInputError(
            f"It is unclear which orders and lines belong together in {_format_names(paths[:6])}. "
            "Import one file of orders and its file of lines at a time.",
            "bad_file",
        )
    joined = _Source(
        paths, *join_order_lines(orders[0].table, lines[0].table, options, temp_directory)
    )
    return [joined if each is orders[0] else each for each in sources if each is not lines[0]]


@contextmanager
def _name_errors(paths: Sequence[Path], file_count: int) -> Iterator[None]:
    """Prefix an error's message with the names of `paths`, if there are several files."""
    try:
        yield
    except CoterieError as error:
        if file_count == 1:
            raise
        raise type(error)(f"{_format_names(paths)}: {error}", error.code, **error.details) from None


def _format_names(paths: Sequence[Path]) -> str:
    return " + ".join(path.name for path in paths)
