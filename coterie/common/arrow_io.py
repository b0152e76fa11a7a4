"""Writes and memory-maps Arrow IPC files."""

from pathlib import Path

import polars as pl
import pyarrow as pa


def write_arrow_table(table: pl.DataFrame, path: Path) -> None:
    """Write `table` as one uncompressed record batch, which `map_arrow_table` can map."""
    arrow_table = table.rechunk().to_arrow()
    with pa.ipc.new_file(str(path), arrow_table.schema) as writer:
        writer.write_table(arrow_table)


def map_arrow_table(path: Path) -> pl.DataFrame:
    """Return a memory-mapped table, whose pages are shared between processes."""
    return pl.DataFrame(pa.ipc.open_file(pa.memory_map(str(path))).read_all())
