"""Orders that version 0.1.0 stored keep their totals.

The fixture holds the files and requests that this version was given, the rows that it stored, and
each user's total and event count. It is never regenerated.
"""

import json
from contextlib import closing
from pathlib import Path

import pytest
from alembic import command
from sqlalchemy import MetaData

from coterie.context import AppContext
from coterie.db import schema
from coterie.settings import Settings
from tests.ingestion.shop_client import ShopClient

FIXTURE = json.loads(Path(__file__).with_name("orders_schema_0001.json").read_text())


@pytest.fixture
def migrated_store(empty_installation, create_client):
    settings = Settings(**empty_installation.settings)
    with closing(AppContext(settings, check_schema=False)) as context:
        with context.database.begin_write() as tx:
            command.upgrade(schema.build_alembic_config(tx), "0001")
            metadata = MetaData()
            metadata.reflect(tx)
            for name, rows in FIXTURE["tables"].items():
                if name == "imports":  # their ids must advance the sequence
                    rows = [{key: row[key] for key in row.keys() - {"id"}} for row in rows]
                tx.execute(metadata.tables[name].insert(), rows)
        schema.migrate_database(context.database)
    return ShopClient(empty_installation, create_client(empty_installation))


def read_totals(store):
    users = {user_id: store.get_user(user_id) for user_id in FIXTURE["users"]}
    return {key: [user.get("total_value"), user.get("event_count")] for key, user in users.items()}


@pytest.mark.parametrize("suffix", ["", "\n"], ids=["same files", "exported again"])
def test_totals_are_unchanged_and_sending_everything_again_changes_nothing(migrated_store, suffix):
    assert read_totals(migrated_store) == FIXTURE["users"]
    assert migrated_store.client.get("/v1/status").json()["currency"] == "USD"
    for text in FIXTURE["files"].values():
        result = migrated_store.import_rows(header=text.removesuffix("\n") + suffix)
        assert (result.accepted, result.updated) == (0, 0)
    for path, body in FIXTURE["requests"]:
        assert migrated_store.post(path, body)[:2] == (0, 0)
    assert read_totals(migrated_store) == FIXTURE["users"]


def test_migrated_orders_can_be_corrected_and_their_imports_undone(migrated_store):
    assert migrated_store.import_rows("a,o1,B,2026-01-01,buy,400").updated == 1
    assert migrated_store.get_total("a") == FIXTURE["users"]["a"][0] + 360
    migrated_store.client.delete("/v1/admin/imports/1").raise_for_status()
    assert [migrated_store.get_total(user_id) for user_id in "bcf"] == [20, 15, 8]
    migrated_store.client.delete("/v1/admin/imports/2").raise_for_status()
    assert [migrated_store.get_total(user_id) for user_id in "bcf"] == [None, 15, None]
    assert migrated_store.client.get("/v1/users?prefix=b").json()["user_ids"] == []
