"""The names under which uploaded files are stored."""

from contextlib import closing

import pytest

from coterie.ingestion.uploads import MAX_FILENAME_BYTES, sanitize_filename
from tests.servers import S3Server


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("Заказы март.csv", "Заказы март.csv"),
        ("注文 (1).csv.gz", "注文 (1).csv.gz"),
        ("आदेश.xlsx", "आदेश.xlsx"),
        ("Ma\u0308rz.csv", "März.csv"),
        ("../a\\b/c.csv", "_a_b_c.csv"),
        ('a\r\n\0"<%#?:*.csv', "a__________.csv"),
        ("a\u202e\u2028\udc80.csv", "a___.csv"),
        (" .. ", "upload"),
        ("", "upload"),
        ("я" * 240 + ".jsonl.gz", "я" * 95 + ".jsonl.gz"),
    ],
)
def test_a_filename_keeps_its_letters_and_suffixes_only(name, expected_name):
    assert sanitize_filename(name) == expected_name
    assert len(expected_name.encode()) <= MAX_FILENAME_BYTES


@pytest.mark.slow
def test_an_upload_keeps_its_name_in_a_bucket(
    create_installation, create_client, monkeypatch, tmp_path
):
    with closing(S3Server(tmp_path)) as server:
        for variable, value in server.environment.items():
            monkeypatch.setenv(variable, value)
        client = create_client(create_installation(storage_url=server.url))
        for name in ("Заказы март (1), копия.csv", "注" * 250 + ".csv"):
            content = "user_id,date\nu,2024-03-25\n"
            upload = client.post("/v1/admin/uploads", params={"name": name}, content=content).json()
            preview = client.post(f"/v1/admin/uploads/{upload['id']}/preview").json()
            assert preview["name"] == sanitize_filename(name)
