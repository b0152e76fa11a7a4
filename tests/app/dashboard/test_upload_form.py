"""The upload form's fragments, requested without a browser."""

import ast
import gzip
import html
import io
import re
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
import xlsxwriter
from fastapi.testclient import TestClient

import coterie.readers
from app.dashboard.upload_form import OPTION_LABELS, reword_message
from app.main import create_app
from coterie.readers import ReadOptions
from tests.installation import Installation, build_auth_headers

ORDERS = "user_id,date,sku,value\nu,2024-03-25,A,5\n"
CUSTOMERS = "Customer ID,Email,First Name,Created At\n1,ann@example.com,Ann,2024-03-25\n"
CATALOGUE = "sku,title,category\nA,Green tea,Tea\n"
FLAG_OR_PATH_PATTERN = r"--[a-z]|Value error|COLUMN|`coterie|\bmapping\.|\w: (String|Input|List)"


def create_archive(**text_by_stem):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for stem, text in text_by_stem.items():
            archive.writestr(f"{stem}.csv", text)
    return buffer.getvalue()


def create_workbook(*sheet_names):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as workbook:
        for sheet in map(workbook.add_worksheet, sheet_names):
            for index, line in enumerate(ORDERS.splitlines()):
                sheet.write_row(index, 0, line.split(","))
    return buffer.getvalue()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """An admin client of an installation into which nothing is imported."""
    with closing(Installation(tmp_path_factory.mktemp("uploads"))) as installation:
        app = create_app(installation.context, lambda: None)
        with TestClient(app, headers=build_auth_headers("admin")) as client:
            yield client


def upload_file(client, content, name="file.csv"):
    return client.post("/v1/admin/uploads", params={"name": name}, content=content).json()["id"]


def render_form(client, content):
    return client.get(f"/dashboard/fragments/uploads/{upload_file(client, content)}").text


def render_preview(client, content, **options):
    path = f"/dashboard/fragments/uploads/{upload_file(client, content)}"
    return client.post(path, json=options).raise_for_status().text


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


@pytest.mark.parametrize(
    ("content", "expected_kind"),
    [
        (ORDERS, "events"),
        (CUSTOMERS, "users"),
        (CATALOGUE, "items"),
        (create_archive(a=CATALOGUE, b=CATALOGUE), "items"),
        (create_archive(customers=CUSTOMERS, orders=ORDERS), "events"),
        (b"\x1f\x8b truncated", "events"),
    ],
    ids=["orders", "customers", "catalogue", "catalogue archive", "mixed archive", "corrupt"],
)
def test_the_detected_kind_is_selected(client, content, expected_kind):
    assert re.findall(r'value="(\w+)" selected', render_form(client, content)) == [expected_kind]


def test_the_form_has_a_field_for_every_read_option(client):
    names = set(re.findall(r' name="(\w+)"', render_form(client, ORDERS)))
    assert names == OPTION_LABELS.keys() == ReadOptions.model_fields.keys() - {"mapping"}


def test_the_preview_shows_the_titles_and_emails_that_would_be_written(client):
    content = (
        "customer_id,email,date,sku,product_name,warehouse\n"
        "1,old@example.com,2024-03-25,A,Old tea,North\n"
        "1,ann@example.com,2024-03-26,A,Green tea,North\n"
        "1,rejected@example.com,never,A,Rejected tea,North\n"
    )
    text = extract_text(render_preview(client, content))
    assert text.count("ann@example.com") == text.count("Green tea") == 2
    assert "old@" not in text
    assert "Rejected tea" not in text
    assert "gets 1 title" in text
    assert "get 1 email" in text
    assert "Columns not used: warehouse" in text

    preview = client.post(f"/v1/admin/uploads/{upload_file(client, content)}/preview").json()
    assert (preview["titles"], preview["emails"]) == ({"A": "Green tea"}, {"1": "ann@example.com"})


def test_the_preview_of_an_archive_covers_each_file(client):
    other = "customer,date,sku,value,warehouse\nv,2024-03-26,B,7,North\nv,never,B,7,North\n"
    text = extract_text(render_preview(client, create_archive(a=ORDERS, b=other)))
    assert "a.csv , the first of 2 files" in text
    for expected in (
        "User id from customer",
        "not used: warehouse",
        "1 of 2 rows",
        "Import 2 rows",
    ):
        assert expected in text


def test_orders_and_their_lines_in_an_archive_are_joined_with_the_selected_columns(client):
    archive = create_archive(
        lines="order_id,sku,price,quantity\n1,A,5,2\n", orders="order_id,who,date\n1,u,2024-03-25\n"
    )
    assert 'value="who"' in render_preview(client, archive)
    text = extract_text(render_preview(client, archive, mapping={"user_id": "who"}))
    assert "u purchase 25 Mar 2024, 00:00 A 10.0" in text


ERROR_CASES = {
    "missing column": ("who,date\nu,2024-03-25\n", {}, "No column for “User id”"),
    "missing item id": ("a,b\nx,y\n", {"kind": "items"}, "the field “Item id”"),
    "tied columns": (
        "user_id,Customer ID,date\n1,a,2024-03-25\n1,b,2024-03-26\n",
        {},
        "“User id” set to “Customer ID”",
    ),
    "value or quantity": (
        "user_id,date,price,amount\nu,2024-03-25,5,2\n",
        {},
        "“Value” set to “amount” or “Quantity” set to “amount”",
    ),
    "order total": (
        "user_id,date,order_id,sku,total\nu,2024-03-25,1,A,9\nu,2024-03-25,1,B,9\n"
        "u,2024-03-25,2,A,4\n",
        {},
        "“Order total” set to “total”",
    ),
    "unused value": (
        "user_id,date,xyz\nu,2024-03-25,$5.00\n",
        {},
        "without it with “Value” set to “None”.",
    ),
    "vague type": (
        "user_id,date,type,value\nu,2024-03-25,RECURRING,5\n",
        {},
        "“Event type” set to “None”, or",
    ),
    "views or purchases": (
        "user_id,date,sku,price,session_id\nu,2024-03-25,A,5,s\n",
        {},
        "“Default event type” set to “view” or “Default event type” set to “purchase”.",
    ),
    "ambiguous sheet": (create_workbook("March", "April"), {}, "one with the field “Sheet”."),
    "unknown sheet": (create_workbook("March"), {"sheet": "May"}, "the sheets 'March'"),
    "sheet column count": (create_workbook("March"), {"columns": ["a"]}, "“Column names”"),
    "unknown column": (ORDERS, {"mapping": {"value": "x"}}, "names the column 'x'"),
    "unknown field": (ORDERS, {"mapping": {"x": "sku"}}, "names the field 'x'"),
    "customers as events": (CUSTOMERS, {}, "“It holds” set to “Customer details”"),
    "catalogue as events": (CATALOGUE, {}, "“It holds” set to “A catalogue”"),
    "ambiguous date": (
        "user_id,date\nu,03/04/2024\n",
        {},
        "“Date order” set to “Day first” or “Month first”.",
    ),
    "conflicting dates": ("user_id,date\nu,25/04/2024\nu,04/25/2024\n", {}, "“Date order”"),
    "two-digit year": ("user_id,date\nu,24/03/05\nu,24/04/06\n", {}, "“Year first” or"),
    "ambiguous decimal": (
        "user_id,date,value\nu,2024-03-25,1.234\n",
        {},
        "“Decimal mark” set to “1,234.56” or “1.234,56”.",
    ),
    "uncertain encoding": (
        ("user_id,date,title\n" + "u,2024-03-25,绿茶和咖啡的礼品盒\n" * 20).encode("gbk"),
        {},
        "“Encoding”",
    ),
    "binary": (bytes(range(256)) * 9, {}, "“Encoding”"),
    "wrong encoding": ("user_id\né\n", {"encoding": "ascii"}, "the field “Encoding”"),
    "column count": (ORDERS, {"columns": ["a", "b"]}, "the field “Column names”"),
    "empty": ("", {}, "The file is empty"),
    "invalid JSON": ("[{]", {}, "JSON"),
    "corrupt gzip": (gzip.compress(ORDERS.encode())[:20], {}, "corrupt"),
    "corrupt Parquet": (b"PAR1 truncated", {}, "corrupt"),
    "corrupt zip": (create_archive(a=ORDERS)[:40], {}, "not a readable"),
    "file in an archive": (create_archive(a=ORDERS, b=CATALOGUE), {}, "In b.csv: The file looks"),
    "too many traits": (
        ",".join(["user_id", *(f"t{i}" for i in range(400))]) + "\n" + ",".join("x" * 401),
        {"kind": "users"},
        "Export fewer columns",
    ),
    "unknown time zone": (ORDERS, {"timezone": "Mars"}, "“Time zone” is invalid: unknown time"),
    "unknown encoding": (ORDERS, {"encoding": "x"}, "“Encoding” is invalid: unknown encoding"),
    "long event type": (ORDERS, {"event_type": "x" * 300}, "type” is invalid: it should have"),
    "too many names": (ORDERS, {"columns": ["a"] * 9999}, "“Column names” is invalid: it should"),
}


@pytest.mark.parametrize("case", ERROR_CASES)
def test_an_error_names_the_fields_of_the_form(client, case):
    content, options, expected_text = ERROR_CASES[case]
    markup = render_preview(client, content, **options)
    message = extract_text(re.search(r'role="alert">(.*?)</div>', markup, re.DOTALL)[1])
    assert expected_text in message
    assert not re.search(FLAG_OR_PATH_PATTERN, message)


def test_every_flag_in_the_source_of_the_readers_is_reworded():
    for path in Path(coterie.readers.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            for flag in re.findall(r"--[a-z][a-z-]+", node.value) if is_text else ():
                message = "--map value=x" if flag == "--map" else flag
                assert "--" not in reword_message(message).text, path.name


def test_a_quoted_cell_is_not_reworded():
    message = "The file's columns are '--sheet', \"it's for value\" and 'as title'."
    assert reword_message(message).text == message


def test_notes_name_the_fields_of_the_form(client):
    text = extract_text(render_preview(client, ORDERS))
    assert "“Event type” is 'purchase'" in text
    assert "the field “Default event type” sets another" in text


def test_an_invalid_option_keeps_the_selected_columns(client):
    markup = render_preview(client, ORDERS, timezone="Mars", mapping={"category": "sku"})
    assert 'value="sku" selected' in markup
    assert "data-expand-options" in markup
