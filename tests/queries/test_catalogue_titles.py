"""A catalogue that is imported or undone after a build changes the titles without a rebuild."""

import threading
from contextlib import closing

import polars as pl
import pytest
from sqlalchemy import event

from coterie.ingestion.importing import import_file
from coterie.readers import ReadOptions
from tests.helpers import SIMILAR_PATH, USER_ID, copy_installation, publish_release_copy
from tests.installation import TEST_KEYS
from tests.servers import PostgresServer, wait_until

TITLED_LISTS = {
    "/v1/communities/1": "items",
    "/v1/communities/1/items": "items",
    f"/v1/users/{USER_ID}/items": "items",
    f"/v1/users/{USER_ID}/community/reasons": "reasons",
    f"/v1/users/{USER_ID}/compare/u000002": "shared",
}


@pytest.fixture
def renamed_items(shop):
    return shop.items.with_columns(title="Deluxe " + pl.col("item_id"))


def import_catalogue(installation, items):
    path = installation.directory / "catalogue.csv"
    items.write_csv(path)
    return import_file(installation.context, path, ReadOptions(kind="items"))


def wait_for_title(client, prefix):
    def has_title():
        return client.get("/v1/communities/1").json()["items"][0]["title"].startswith(prefix)

    wait_until(has_title)


def read_item_titles(client):
    """Return the titles of the items in each response that lists some, by path."""
    lists = {path: client.get(path).json()[key] for path, key in TITLED_LISTS.items()}
    lists["/v1/communities"] = client.get("/v1/communities").json()["communities"][0]["items"]
    response = client.post("/v1/interested", json={"item_id": "i00001"})
    lists["/v1/interested"] = response.json()["matches"]
    return {
        path: [entry["title"] for entry in entries if entry.get("kind", "item") == "item"]
        for path, entries in lists.items()
    }


def search_words(client, words):
    return client.post("/v1/interested", json={"words": words}).json()


def sign_in(client):
    headers = {"X-Coterie-Page": "1"}
    client.post("/dashboard/session/key", content=TEST_KEYS["admin"], headers=headers)


def test_imported_titles_are_served_everywhere_until_the_import_is_undone(
    built_installation, api_client, renamed_items
):
    original_titles = read_item_titles(api_client)
    result = import_catalogue(built_installation, renamed_items)
    wait_for_title(api_client, "Deluxe")

    for path, titles in read_item_titles(api_client).items():
        assert {title[:9] for title in titles} == {"Deluxe i0"}, path
    matches = search_words(api_client, "deluxe i00001")["matches"]
    assert [match["title"] for match in matches] == ["Deluxe i00001"]
    assert search_words(api_client, "kit")["code"] == "no_match"
    sign_in(api_client)
    for path in ("/communities/1", f"/users/{USER_ID}"):
        assert "Deluxe i0" in api_client.get(path).text
    assert "Deluxe i0" in built_installation.run_command("items", "--user", USER_ID)

    api_client.delete(f"/v1/admin/imports/{result.id}").raise_for_status()
    assert read_item_titles(api_client) == original_titles
    assert search_words(api_client, "deluxe")["code"] == "no_match"


def test_undoing_the_catalogue_of_a_release_removes_its_titles(api_client):
    imports = api_client.get("/v1/data").json()["imports"]
    import_id = next(record["id"] for record in imports if record["kind"] == "items")
    api_client.delete(f"/v1/admin/imports/{import_id}").raise_for_status()
    assert all(set(titles) == {None} for titles in read_item_titles(api_client).values())


def test_a_new_category_matches_its_items_and_a_profile_lists_a_title_once(
    built_installation, api_client, shop
):
    items = shop.items.with_columns(
        title=pl.lit("Deluxe"),
        category=pl.when(pl.col("item_id") == "i00001").then(pl.lit("Clearance")),
    )
    import_catalogue(built_installation, items)
    wait_for_title(api_client, "Deluxe")

    assert len(api_client.get("/v1/communities/1").json()["items"]) == 1
    matches = api_client.post("/v1/interested", json={"category": "clearance"}).json()["matches"]
    assert [match["name"] for match in matches] == ["i00001"]
    recommended_items = api_client.get(f"/v1/users/{USER_ID}/items").json()["items"]
    assert all(item["category"] for item in recommended_items)


def test_lookups_run_no_sql_and_another_release_gets_the_titles_too(
    built_installation, api_client, renamed_items
):
    import_catalogue(built_installation, renamed_items)
    record = publish_release_copy(built_installation)
    wait_until(lambda: api_client.get(SIMILAR_PATH).json()["release"] == record.id)
    thread_names = set()

    @event.listens_for(built_installation.context.database.engine, "before_cursor_execute")
    def record_thread_name(*arguments):
        thread_names.add(threading.current_thread().name)

    for path in (SIMILAR_PATH, f"/v1/users/{USER_ID}/community", "/v1/communities"):
        api_client.get(path).raise_for_status()
    assert api_client.get("/v1/communities/1").json()["items"][0]["title"].startswith("Deluxe")
    assert thread_names <= {"poller"}


def test_imported_titles_are_served_during_a_database_outage(
    built_installation, create_installation, create_client, renamed_items
):
    with closing(PostgresServer()) as postgres:
        installation = create_installation(database_url=postgres.create_database())
        client = create_client(copy_installation(installation, built_installation))
        sign_in(client)
        import_catalogue(installation, renamed_items)
        wait_for_title(client, "Deluxe")
        postgres.stop("immediate")
        for path in ("/communities/1", "/v1/communities", f"/v1/users/{USER_ID}/items"):
            assert "Deluxe i0" in client.get(path).raise_for_status().text
        client.get("/").raise_for_status()
