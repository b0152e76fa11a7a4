"""Semantic topic matching, with the `content` extra and the real text model."""

import polars as pl
import pytest

TEXT_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


@pytest.mark.slow
def test_words_in_other_languages_and_an_item_without_events_match_semantically(
    create_installation, shop, create_client
):
    installation = create_installation(text_model=TEXT_MODEL)
    new_item = pl.DataFrame({"item_id": "new", "title": "Angling rod and reel", "category": None})
    catalogue = pl.concat([shop.items, new_item.cast(pl.String)])
    shop.events.write_parquet(installation.directory / "events.parquet")
    catalogue.write_parquet(installation.directory / "items.parquet")
    installation.run_command("import", "events.parquet")
    installation.run_command("import", "--items", "items.parquet")
    installation.run_command("build")
    api_client = create_client(installation)

    for topic, expected_group in (
        ({"words": "Säugling"}, 0),
        ({"words": "café"}, 1),
        ({"words": "jardín"}, 2),
        ({"item_id": "new"}, 3),
    ):
        users = api_client.post("/v1/interested", json=topic | {"size": 20}).json()["users"]
        assert {int(user["user_id"][1:]) // 60 for user in users} == {expected_group}
    assert api_client.post("/v1/interested", json={"words": "tax law"}).json()["code"] == "no_match"
