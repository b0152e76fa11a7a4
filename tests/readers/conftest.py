import itertools
import json
from dataclasses import dataclass

import polars as pl
import pytest

from coterie.events.schemas import EVENT_SCHEMA, REJECTION_SCHEMA
from coterie.readers import ReadOptions, TableReader, open_table


@dataclass
class ReadResult:
    table: TableReader
    rows: pl.DataFrame
    rejected: pl.DataFrame
    guest_count: int

    @property
    def rejection_codes(self):
        """The (line number, error code) pair of each rejected row."""
        return self.rejected.select("position", "code").rows()


@pytest.fixture(scope="session")
def read_file(tmp_path_factory):
    """Return a function that writes text or bytes to a file and reads all of its batches."""
    root, counter = tmp_path_factory.mktemp("files"), itertools.count()

    def read_file(content, name="upload", **options):
        directory = root / str(next(counter))
        directory.mkdir()
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        table = open_table(directory / name, ReadOptions(**options), directory / "temp")
        batches = list(table.iter_batches())
        rows = pl.concat([batch.rows for batch in batches] or [EVENT_SCHEMA.to_frame()])
        rejected = pl.concat([REJECTION_SCHEMA.to_frame(), *(batch.rejected for batch in batches)])
        return ReadResult(table, rows, rejected, sum(batch.guest_count for batch in batches))

    return read_file


@pytest.fixture(scope="session")
def read_events(read_file):
    """Return a function that reads a file as (user_id, event_type, item_id, value) tuples."""

    def read_events(content, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        rows = read_file(content, **options).rows
        return rows.select("user_id", "event_type", "item_id", "value").rows()

    return read_events
