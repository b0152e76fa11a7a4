"""Directories, archives, joined files, separators and encodings."""

import io
import zipfile

import polars as pl
import pytest

from coterie.common.errors import InvalidInputError, TooLargeError
from coterie.readers import ReadOptions, containers, open_files

HEADER = "user,date,sku\n"
ORDERS = "id,customer_id,created_at,status,total\n1,u,2025-04-01,paid,45\n2,v,2025-04-02,paid,7\n"
LINES = "id,order_id,sku,price,quantity\n91,1,A,10,2\n92,1,B,20,1\n93,3,A,10,1\n"


def build_archive(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


@pytest.fixture(params=["directory", "zip"])
def open_container(request, tmp_path):
    def open_container(files):
        path = tmp_path / "container"
        if request.param == "zip":
            path.write_bytes(build_archive(files))
        else:
            path.mkdir()
            for name, text in files.items():
                (path / name).write_text(text)
        return open_files([path], ReadOptions(), tmp_path / "temp")

    return open_container


def read_rows(file):
    return pl.concat(batch.rows for batch in file.reader.iter_batches())


def test_files_share_one_date_order(open_container):
    files = open_container(
        {"1.csv": HEADER + "u,04/12/2025,A", "2.csv": HEADER + "u,04/13/2025,A", "README.md": "x"}
    )
    dates = [(file.name, str(read_rows(file)["timestamp"][0].date())) for file in files]
    assert dates == [("1.csv", "2025-04-12"), ("2.csv", "2025-04-13")]


def test_date_order_without_evidence_raises_and_names_the_file(open_container):
    with pytest.raises(InvalidInputError, match=r"^1\.csv: Line 2.*--date-order"):
        open_container({"1.csv": HEADER + "u,04/12/2025,A", "2.csv": HEADER + "u,04/04/2025,A"})


def test_lines_are_joined_to_their_orders(open_container):
    [file] = open_container({"lines.csv": LINES, "orders.csv": ORDERS})
    assert read_rows(file).select("user_id", "order_id", "item_id", "value").rows() == [
        ("u", "1", "A", 20),
        ("u", "1", "B", 20),
        ("v", "2", None, 7),
    ]
    rejected = pl.concat(batch.rejected for batch in file.reader.iter_batches())
    assert rejected.rows() == [(4, "bad_row", "the orders file has no valid row for order '3'")]


def test_repeated_order_cannot_be_joined(open_container):
    with pytest.raises(InvalidInputError, match="several rows for the order '1'"):
        open_container({"lines.csv": LINES, "orders.csv": ORDERS + "1,w,2025-04-03,paid,1\n"})


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_UNPACKED_BYTES"])
def test_container_over_a_limit_raises(open_container, monkeypatch, limit):
    monkeypatch.setattr(containers, limit, 1)
    with pytest.raises(TooLargeError, match="has over 1 "):
        open_container({"1.csv": HEADER, "2.csv": HEADER})


def test_archive_is_one_table_only_if_it_has_one_data_file(read_events):
    files = {"a/1.csv": HEADER + "u,2025-04-01,A", "__MACOSX/._1.csv": "x"}
    assert read_events(build_archive(files)) == [("u", "interaction", "A", None)]
    with pytest.raises(InvalidInputError, match="contains 2 files"):
        read_events(build_archive(files | {"2.csv": HEADER}))


def test_double_colon_separates_cells(read_events):
    rows = read_events("1::10::5::1000000000\n", columns=["user_id", "item_id", "x", "timestamp"])
    assert rows == [("1", "interaction", "10", None)]


@pytest.mark.parametrize(
    "text",
    [
        "2025-03-20 17:00:00 +0800 CST",
        "2025-03-20 09:00:00.0 +0000 UTC m=+0.001",
        "Thu Mar 20 09:00:00 UTC 2025",
    ],
)
def test_go_and_unix_times_are_parsed(read_file, text):
    assert str(read_file(f"{HEADER}u,{text},A").rows["timestamp"][0]) == "2025-03-20 09:00:00+00:00"


@pytest.mark.parametrize(
    ("text", "encoding"), [("绿茶", "gbk"), ("łyżka", "cp1250"), ("緑茶です", "cp932")]
)
def test_other_encoding_raises_until_it_is_named(read_file, text, encoding):
    content = (HEADER + "u,2025-04-01,mug\n" * 300 + f"u,2025-04-01,{text}\n").encode(encoding)
    with pytest.raises(InvalidInputError, match="--encoding"):
        read_file(content)
    assert read_file(content, encoding=encoding).rows["item_id"][-1] == text
