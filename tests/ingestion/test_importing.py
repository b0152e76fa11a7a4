import gzip
import subprocess

import polars as pl
import pytest

from coterie.common.errors import InvalidInputError
from coterie.common.types import ignore_progress
from coterie.db import aliases, events, facts
from coterie.ingestion import importing, partitioning
from coterie.ingestion.importing import import_file
from coterie.ingestion.undo import undo_import
from coterie.ingestion.users import erase_user
from coterie.readers import ReadOptions, row_conversion
from tests.installation import CLI_PATH, serialize_events, wait_for_job
from tests.servers import wait_until

HEADER = "user_id,item_id,event_type,timestamp\n"


def import_csv(installation, text, kind="events", progress=ignore_progress):
    path = installation.directory / "file.csv"
    path.write_text(text)
    return import_file(installation.context, path, ReadOptions(kind=kind), progress)


def read_stored_pairs(installation):
    """Return the sorted (user_id, item_id) pairs of all stored events."""
    with installation.context.database.begin_read() as tx:
        return sorted(
            pl.concat(events.stream_events(tx, events.HISTORY_COLUMNS))
            .select("user_id", "item_id")
            .rows()
        )


def format_csv(*pairs):
    """Return CSV text with one view event for each (user_id, item_id) pair."""
    return HEADER + "".join(f"{user_id},{item_id},view,2026-01-05\n" for user_id, item_id in pairs)


def test_same_events_in_another_file_format_are_all_duplicates(empty_installation, shop):
    rows = pl.concat([shop.events.head(300), shop.events.head(2)])
    counts = []
    for name, write_file in (
        ("a.csv", rows.write_csv),
        ("a.parquet", rows.write_parquet),
        ("a.jsonl", rows.write_ndjson),
    ):
        path = empty_installation.directory / name
        write_file(path)
        result = import_file(empty_installation.context, path, ReadOptions())
        counts.append((result.accepted, result.duplicates, result.rejected))
    assert counts == [(302, 0, 0), (0, 302, 0), (0, 302, 0)]


def test_failed_import_resumes_and_keeps_identical_rows_as_separate_events(
    empty_installation, monkeypatch
):
    monkeypatch.setattr(partitioning, "PARTITION_ROWS", 10)
    monkeypatch.setattr(importing, "COMMIT_ROWS", 4)
    pairs = [(f"u{index % 7}", f"i{index % 3}") for index in range(42)]

    def interrupt_import(fraction):
        if fraction > 0.6:
            raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        import_csv(empty_installation, format_csv(*pairs), progress=interrupt_import)
    assert 0 < len(read_stored_pairs(empty_installation)) < 42
    assert import_csv(empty_installation, format_csv(*pairs)).id == 1
    assert read_stored_pairs(empty_installation) == sorted(pairs)


def test_undo_keeps_events_that_another_import_or_the_api_also_supplied(
    empty_installation, create_client
):
    first_import = import_csv(
        empty_installation, format_csv(("a", "unique"), ("a", "shared"), ("a", "api"))
    )
    second_import = import_csv(empty_installation, format_csv(("a", "shared"), ("b", "unique")))
    event = {"user_id": "a", "item_id": "api", "event_type": "view", "timestamp": "2026-01-05"}
    response = create_client(empty_installation).post("/v1/events", json={"events": [event]})
    assert response.json()["duplicates"] == 1

    assert undo_import(empty_installation.context, first_import.id).removed == 1
    assert read_stored_pairs(empty_installation) == [("a", "api"), ("a", "shared"), ("b", "unique")]
    assert undo_import(empty_installation.context, second_import.id).removed == 2
    assert read_stored_pairs(empty_installation) == [("a", "api")]


def test_newest_catalogue_takes_precedence_and_undo_restores_the_previous_one(empty_installation):
    import_csv(empty_installation, "item_id,title,category\na,Tea,Drinks\nb,Cup,\n", "items")
    second_import = import_csv(empty_installation, "item_id,title\na,Oops\n", "items")
    repeated_import = import_csv(empty_installation, "item_id,title\na,Oops\n", "items")
    assert repeated_import.duplicates == 1

    def read_catalogue_rows():
        with empty_installation.context.database.begin_read() as tx:
            return facts.read_catalogue(tx).sort("item_id").rows()

    for result in (second_import, repeated_import):
        assert read_catalogue_rows() == [("a", "Oops", "Drinks"), ("b", "Cup", None)]
        undo_import(empty_installation.context, result.id)
    assert read_catalogue_rows() == [("a", "Tea", "Drinks"), ("b", "Cup", None)]


def test_repeated_trait_imports_retain_a_bounded_number_of_versions(empty_installation):
    for visit_count in range(40):
        import_csv(empty_installation, f"user_id,visits,tier\na,{visit_count},gold\n", "users")
    with empty_installation.context.database.begin_read() as tx:
        traits = facts.read_traits(tx, aliases.list_aliases(tx)).rows()
        counts = dict(
            tx.exec_driver_sql("SELECT name, count(*) FROM user_facts GROUP BY name").all()
        )
    assert traits == [("a", "tier", "gold"), ("a", "visits", "39")]
    assert counts == {"visits": facts.MAX_VERSIONS, "tier": facts.RETAINED_VERSIONS + 1}


def test_ambiguous_date_fails_before_anything_is_written(empty_installation):
    with pytest.raises(InvalidInputError, match="--date-order"):
        import_csv(empty_installation, HEADER + "a,x,view,03/04/2026\n")
    assert read_stored_pairs(empty_installation) == []


def test_import_command_reports_counts_and_writes_rejected_rows_with_escaped_formulas(
    create_installation,
):
    installation = create_installation()
    (installation.directory / "in.csv").write_text(
        format_csv(("a", "x")) + ",=1+1,view,2026-01-05\nb,y,view,never\n"
    )
    output = installation.run_command("import", "in.csv", "--dry-run")
    assert "3 rows of events, 2 would be rejected" in output
    assert read_stored_pairs(installation) == []

    assert "1 accepted, 0 duplicates, 2 rejected" in installation.run_command("import", "in.csv")

    rejected = pl.read_csv(installation.home / "rejects/1/rejected.csv")
    assert rejected.select("line", "code", "item_id").rows() == [
        (3, "missing_field", "'=1+1"),
        (4, "bad_timestamp", "y"),
    ]
    assert "1 rows removed" in installation.run_command("undo-import", 1)


def test_upload_is_previewed_imported_by_a_job_and_then_deleted(create_installation, shop):
    installation = create_installation()
    api_client = installation.start_server()
    text = shop.events.head(50).write_csv(separator=";") + "x;view;never\n"
    upload_id = api_client.post(
        "/v1/admin/uploads",
        params={"name": "../o rders.csv.gz"},
        content=gzip.compress(text.encode()),
    ).json()["id"]

    preview = api_client.post(f"/v1/admin/uploads/{upload_id}/preview").json()
    assert (preview["layout"]["fields"]["user_id"], preview["rejected"]) == ("user_id", 1)
    assert preview["rows"][0]["item_id"] == serialize_events(shop.events)[0]["item_id"]

    job_id = api_client.post(f"/v1/admin/uploads/{upload_id}/import").json()["id"]
    job = wait_for_job(api_client, job_id)
    assert job["status"] == "succeeded"
    assert (job["result"]["accepted"], job["result"]["rejected"]) == (50, 1)
    import_path = f"/v1/admin/imports/{job['result']['id']}"
    assert "never" in api_client.get(f"{import_path}/rejected").text
    wait_until(lambda: not list(installation.home.glob("uploads/*")))
    assert api_client.delete(import_path).json()["removed"] == 50


EMAIL_CSV = "email,date,sku,amount\nAna@X.org,2026-01-05,A,10\nana@x.org,2026-01-06,B,20\n"


def test_email_is_one_user_in_any_letter_case(empty_installation, create_client):
    client = create_client(empty_installation)
    results = [import_csv(empty_installation, EMAIL_CSV) for _ in range(2)]
    assert [result.accepted for result in results] == [2, 0]
    with empty_installation.context.database.begin_read() as tx:
        assert aliases.list_aliases(tx).rows() == [("Ana@X.org", "ana@x.org")]
    wait_until(lambda: client.get("/v1/users/Ana@X.org").json().get("total_value") == 30)
    for result in results:
        undo_import(empty_installation.context, result.id)
    assert read_stored_pairs(empty_installation) == []
    assert client.get("/v1/users/Ana@X.org").status_code == 404


def test_erased_email_stays_erased_in_another_letter_case(empty_installation):
    import_csv(empty_installation, format_csv(("ana@x.org", "A")))
    erase_user(empty_installation.context, "ana@x.org")
    result = import_csv(empty_installation, EMAIL_CSV)
    assert (result.accepted, result.dropped) == (0, 2)


def test_repeat_replaces_an_import_that_read_the_file_differently(empty_installation, monkeypatch):
    text = "customer_id,email,date,sku,amount\n0,a@x.org,2026-01-05,A,10\n7,,2026-01-05,B,5\n"
    with monkeypatch.context() as patch:
        patch.setattr("coterie.db.imports.READER_VERSION", 0)
        patch.setattr(row_conversion, "resolve_user_ids", lambda ids, _: ids["user_id"])
        import_csv(empty_installation, text)
    assert read_stored_pairs(empty_installation) == [("0", "A"), ("7", "B")]
    assert "replaces import 1" in import_csv(empty_installation, text).notes[-1]
    assert read_stored_pairs(empty_installation) == [("7", "B"), ("a@x.org", "A")]
    assert import_csv(empty_installation, text).duplicates == 2


def test_rows_that_share_an_event_id_are_duplicates_only_if_equal(empty_installation):
    text = "event_id,user_id,timestamp,sku\n" + "".join(f"e,u,2026-01-05,{i}\n" for i in "ABB")
    results = [import_csv(empty_installation, text) for _ in range(2)]
    assert [(result.accepted, result.duplicates) for result in results] == [(2, 1), (0, 3)]
    assert read_stored_pairs(empty_installation) == [("u", "A"), ("u", "B")]


@pytest.mark.parametrize("id_column", ["order_id", "event_id", "note"])
def test_later_export_of_a_cancelled_order_removes_its_revenue(
    empty_installation, create_client, id_column
):
    client = create_client(empty_installation)
    for status in ("paid", "cancelled"):
        text = f"user_id,{id_column},date,sku,amount,status\nu,o1,2026-01-05,A,10,{status}\n"
        import_csv(empty_installation, text)
    assert client.get("/v1/users/u").json()["total_value"] == 0


def test_standard_input_is_imported_and_its_columns_are_printed(create_installation):
    installation = create_installation()
    result = subprocess.run(
        [CLI_PATH, "import", "-"],
        input="user,date,sku,shelf\nu,2026-01-05,A,3\n",
        env=installation.environment,
        capture_output=True,
        text=True,
    )
    assert "stdin: 1 accepted" in result.stdout
    assert "columns: user_id=user, timestamp=date, item_id=sku\n  unused: shelf" in result.stderr


def test_user_zero_of_a_numbered_shop_is_a_user_and_a_walk_in_customer_is_not(create_installation):
    installation = create_installation()
    rows = (f"{user},o{n},A,2026-01-05,5\n" for n, user in enumerate([0, 1, 2, "Walk-in Customer"]))
    assert import_csv(installation, "user_id,order_id,sku,date,value\n" + "".join(rows)).guests == 1
    assert read_stored_pairs(installation) == [("0", "A"), ("1", "A"), ("2", "A")]


def test_equal_amounts_that_may_be_the_items_prices_are_not_taken_for_order_totals(
    create_installation,
):
    rows = (f"o{n},u,2026-01-05,{item}{n},{10 + n}\n" for n in range(5) for item in "AB")
    with pytest.raises(InvalidInputError, match="the order's total or each line's value"):
        import_csv(create_installation(), "order_id,customer_id,date,sku,amount\n" + "".join(rows))
