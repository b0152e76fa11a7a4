"""Browser tests of the upload form on the Data page."""

import polars as pl
from playwright.sync_api import expect

from tests.app.dashboard.test_upload_form import CUSTOMERS, ORDERS, create_archive
from tests.ingestion.shop_client import HEADER, ShopClient
from tests.installation import TEST_KEYS


def select_file(admin, name, content):
    buffer = content if isinstance(content, bytes) else content.encode()
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": buffer}
    admin.get_field("File to import").set_input_files(file)
    expect(admin.page.locator("#options > h3")).to_have_text(name)
    return admin.wait_for_content()


def test_read_errors_are_corrected_in_the_upload_form(create_installation, open_browser, tmp_path):
    (tmp_path / "orders.csv").write_text("who,date,sku\n007,03/04/2024,tea\n")
    server_client = create_installation().start_server()
    admin = open_browser(server_client).sign_in("admin")
    admin.expected_statuses = {422}

    admin.get_field("File to import").set_input_files(tmp_path / "orders.csv")
    admin.expect_text("No column for “User id”")
    admin.get_field("User id (needed)").select_option("who")
    admin.expect_text("may be day-first or month-first")
    assert "--" not in admin.wait_for_content()
    admin.get_field("Date order").select_option("dmy")
    admin.click_button("Import 1 row")
    admin.expect_text("Your events are in")
    assert server_client.get("/v1/users/007").json()["first_seen"].startswith("2024-04-03")

    admin.click_button("Undo")
    admin.expect_text("orders.csv: 1 event will be removed.")
    admin.click_button("Undo import")
    admin.expect_text("The import is undone")
    assert server_client.get("/v1/users/007").status_code == 404

    admin.expected_statuses = {409}
    assert "No communities yet" in admin.open_page("audiences/new")


def test_questions_are_answered_in_the_form_and_an_archive_is_imported(
    create_installation, open_browser
):
    server_client = create_installation().start_server()
    admin = open_browser(server_client).sign_in("admin")

    text = select_file(admin, "Заказы март.csv", "user_id,date,xyz\nu,2024-03-25,$5.00\n")
    assert "the unused column 'xyz' looks like it" in text
    expect(admin.get_field("Value")).to_have_attribute("aria-invalid", "true")
    admin.get_field("Value").select_option(label="None")
    admin.expect_text("Columns not used: xyz")
    admin.get_field("Value").select_option("xyz")
    expect(admin.page.get_by_role("cell", name="5.0")).to_be_visible()
    admin.click_button("Import 1 row")
    admin.expect_text("Imported: 1 new")
    expect(admin.page.get_by_role("cell", name="Заказы март.csv")).to_be_visible()
    assert server_client.get("/v1/users/u").json()["total_value"] == 5

    archive = create_archive(
        a=ORDERS.replace("u,", "v,"), b=ORDERS.replace("u,", "w,"), c=ORDERS.replace("2024", "x")
    )
    select_file(admin, "days.zip", archive)
    admin.click_button("Import 2 rows")
    admin.expect_text("Imported: 2 new, 0 already known, 0 rejected. 1 file had no valid row.")
    assert server_client.get("/v1/users/w").status_code == 200


def test_a_finishing_import_keeps_the_next_form_and_a_catalogue_offers_a_rebuild(
    built_installation, open_browser, shop
):
    server_client = built_installation.start_server()
    admin = open_browser(server_client).sign_in("admin")
    assert "The catalogue has changed" not in admin.open_page("data")
    items = shop.items.select("item_id", title="Deluxe " + pl.col("title"))
    select_file(admin, "catalogue.csv", items.write_csv())
    expect(admin.get_field("It holds")).to_have_value("items")

    # The job's progress is withheld, so that the page sees its end only once the form is open.
    admin.page.route("**/fragments/jobs/*", lambda route: route.fulfill(body="<i data-poll></i>"))
    admin.click_button("Import 120 rows")
    admin.expect_text("Importing")
    assert "ann@example.com" in select_file(admin, "customers.csv", CUSTOMERS)
    admin.get_field("User id (needed)").select_option("Email")
    admin.wait_for_content()
    admin.page.unroute("**/fragments/jobs/*")
    admin.expect_text("Imported: 120 new")
    admin.expect_text("The title or category of 120 items has changed")
    expect(admin.page.get_by_role("cell", name="catalogue.csv")).to_be_visible()

    admin.click_button("Rebuild to update the names")
    admin.expect_text("Finding communities")
    expect(admin.page.get_by_text("The catalogue has changed")).to_have_count(0)
    assert server_client.get("/v1/communities").json()["release"] == 2
    expect(admin.get_field("It holds")).to_have_value("users")
    admin.click_button("Import 1 row")
    admin.expect_text("Imported: 1 new")
    imports = server_client.get("/v1/data").json()["imports"]
    assert (imports[0]["name"], imports[0]["kind"]) == ("customers.csv", "users")


def test_pages_report_amounts_without_a_rate_and_a_release_with_an_undone_import(
    built_installation, create_client, run_job
):
    client = create_client(built_installation)
    client.post(
        "/dashboard/session/key", content=TEST_KEYS["admin"], headers={"X-Coterie-Page": "1"}
    )
    rows = ("u000001,o,i00001,2026-02-01,buy,5,USD", "u000001,p,i00001,2026-02-01,buy,900,JPY")
    store = ShopClient(built_installation, client)
    result = store.import_rows(*rows, header=f"{HEADER},currency")
    paths = ("/", "/communities/1", "/users/u000001", "/audiences", "/data")
    assert all("left out of sums (1 in JPY)" in client.get(path).text for path in paths)

    run_job(built_installation, "rebuild")
    store.undo(result)
    for page in (client.get(path).text for path in paths):
        assert "still include an undone import" in page
        assert "left out of sums" not in page
