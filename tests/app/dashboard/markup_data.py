"""Test data with HTML markup in every id, title, category, event type and trait."""

import polars as pl
from playwright.sync_api import expect

from coterie.ingestion.importing import import_file
from coterie.readers import ReadOptions

MARKUP = '<a href="x">a</a><img src=x>&lt;%{x}/?#'


def prepend_markup(rows, *columns):
    return rows.with_columns((MARKUP + pl.col(column)).alias(column) for column in columns)


def format_as_csv(entry):
    """Return `entry` as a CSV with a header. Without one, its semicolon is read as a delimiter."""
    return pl.DataFrame({"user_id": [entry]}).write_csv()


def label_with_markup(api_client, community_id):
    label = {"name": f"<b>{community_id}</b>&amp;", "note": MARKUP}
    api_client.patch(f"/v1/communities/{community_id}", json=label).raise_for_status()


def import_catalogue_and_traits(installation, shop):
    traits = shop.groups.select("user_id", tier=pl.format("t{}", "group"))
    rows_by_kind = {
        "items": prepend_markup(shop.items, "item_id", "title", "category"),
        "users": prepend_markup(traits, "user_id", "tier"),
    }
    for kind, rows in rows_by_kind.items():
        path = installation.directory / f"<b>{kind}.parquet"
        rows.write_parquet(path)
        import_file(installation.context, path, ReadOptions(kind=kind))


def upload_and_build(admin, shop, directory):
    """Upload the events of `shop`, import them and build a release, all in the browser."""
    events = shop.events.join(shop.items.select("item_id", "title"), on="item_id")
    orders = prepend_markup(events, "user_id", "item_id", "title").select(
        pl.col("event_type").replace("view", f"{MARKUP}view"),
        "timestamp",
        "item_id",
        "title",
        "value",
        shopper="user_id",
        email=pl.col("user_id") + "@example.com",
    )
    orders_path = directory / "orders.csv"
    orders_path.write_text(orders.write_csv() + "view,never,i1,Tea,,u000001,\n")

    admin.expect_text("Welcome to Coterie")
    admin.get_field("File to import").set_input_files(orders_path)
    admin.get_field("User id (needed)").select_option("shopper")
    expect(admin.page.get_by_role("cell", name=orders["shopper"][0]).first).to_be_visible()
    admin.wait_for_content()
    expect(admin.page.get_by_role("columnheader", name="Email")).to_be_visible()
    admin.expect_text(f"1 of {len(orders) + 1:,} rows will be left out")
    admin.click_button(f"Import {len(orders):,} rows")
    admin.expect_text("Your events are in")
    assert "never" in admin.wait_for_content().partition("Recent rejections")[2]
    admin.click_button("Find communities")
    expect(admin.page.get_by_role("progressbar")).to_be_visible()
    expect(admin.page.locator(".map .point")).to_have_count(len(shop.groups))
