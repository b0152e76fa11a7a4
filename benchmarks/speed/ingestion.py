"""Ingestion into Postgres: HTTP compared with an ORM, and a file import compared with COPY."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import polars as pl
import psycopg

from benchmarks.speed.measurement import measure_cli, print_result, start_peer_api, stop_server
from coterie.events.deduplication import add_deduplication_keys
from coterie.events.schemas import EVENT_SCHEMA
from tests.installation import Installation, serialize_events

EVENT_COUNTS_BY_BATCH_SIZE = {1: 1_000, 100: 40_000, 1_000: 150_000}
CLIENT_COUNT = 4
SEGMENT_NAMES = {"view": "Product Viewed", "cart": "Product Added", "purchase": "Order Completed"}


def measure_http_ingestion(installation: Installation, events_path: Path) -> None:
    client, offset = installation.start_server(), 0
    with start_peer_api(installation.settings["database_url"]) as orm_client:
        for batch_size, event_count in EVENT_COUNTS_BY_BATCH_SIZE.items():
            events, segment_events = (
                serialize_events(pl.scan_parquet(events_path).slice(start, event_count).collect())
                for start in (offset, offset + event_count)
            )
            offset += 2 * event_count
            orm_rate = _measure_event_rate(orm_client, "/v1/events", "events", events, batch_size)
            messages = [
                _build_segment_message(event, offset + index)
                for index, event in enumerate(segment_events)
            ]
            for path, field, records in (
                ("/v1/events", "events", events),
                ("/v1/batch", "batch", messages),
            ):
                rate = _measure_event_rate(client, path, field, records, batch_size)
                print_result(
                    f"`POST {path}`, {batch_size:,} per request",
                    f"{rate:,.0f} events/s",
                    f"ORM: {orm_rate:,.0f}",
                    rate / orm_rate,
                )
    stop_server(client)


def measure_import(
    installation: Installation, reference: Installation, events_path: Path, max_row_count: int
) -> None:
    """Compare `coterie import` with a plain COPY into the database of `reference`.

    The file for COPY already has the table's columns, including the deduplication keys.
    """
    events = pl.scan_parquet(events_path).head(max_row_count).collect()
    events.write_csv(installation.directory / "events.csv")
    rows = (
        add_deduplication_keys(events.match_to_schema(EVENT_SCHEMA, missing_columns="insert"))
        .sort("timestamp")
        .with_columns(pl.col("timestamp").dt.epoch("us"), received_at=0, imports=pl.lit(",1,"))
    )
    rows_path = reference.directory / "rows.csv"
    rows.write_csv(rows_path)
    statement = f"COPY staged ({', '.join(rows.columns)}) FROM STDIN (FORMAT csv, HEADER)"
    row_count = len(rows)
    del events, rows

    reference.run_command("migrate")
    start_time = time.perf_counter()
    with psycopg.connect(reference.settings["database_url"]) as connection:
        connection.execute("CREATE TEMPORARY TABLE staged (LIKE events)")
        with connection.cursor().copy(statement) as copy, rows_path.open("rb") as file:
            while block := file.read(1 << 20):
                copy.write(block)
        connection.execute(
            "INSERT INTO events SELECT * FROM staged ORDER BY user_id, key ON CONFLICT DO NOTHING"
        )
    copy_seconds = time.perf_counter() - start_time
    usage = measure_cli(installation, "import", "events.csv")
    print_result(
        f"`coterie import`, {row_count:,} rows of CSV",
        usage,
        f"COPY and merge: {copy_seconds:.1f} s",
        copy_seconds / usage.seconds,
    )


def _measure_event_rate(
    client: httpx.Client, path: str, field: str, records: list[dict[str, Any]], batch_size: int
) -> float:
    """Post `records` in batches under the JSON key `field`; return accepted events per second."""
    bodies = [
        json.dumps({field: records[start : start + batch_size]})
        for start in range(0, len(records), batch_size)
    ]

    def post_batch(body: str) -> int:
        response = client.post(path, content=body, headers={"Content-Type": "application/json"})
        return response.json()["accepted"]

    start_time = time.perf_counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return sum(pool.map(post_batch, bodies)) / (time.perf_counter() - start_time)


def _build_segment_message(event: dict[str, Any], index: int) -> dict[str, Any]:
    properties = {
        "product_id": event["item_id"],
        "category": event["category"],
        "price": event["value"],
    }
    if event["event_type"] == "purchase":
        properties = {"order_id": f"order-{index}", "products": [properties]}
    return {
        "type": "track",
        "messageId": f"message-{index}",
        "userId": event["user_id"],
        "timestamp": event["timestamp"],
        "event": SEGMENT_NAMES[event["event_type"]],
        "properties": properties,
    }
