"""File formats and encodings, and the handling of malformed files."""

import gzip
import io
import json
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie.common.errors import CoterieError, InvalidInputError, TooLargeError
from coterie.common.limits import MAX_LINE_LENGTH
from coterie.events.schemas import EVENT_SCHEMA
from coterie.readers import ReadOptions, open_frame
from tests.events.strategies import JSON_VALUES, TEXTS, assert_storable

EVENTS = pl.DataFrame(
    {
        "user_id": ["007", "17"],
        "event_type": ["purchase", "view"],
        "timestamp": [datetime(2024, 1, 31, 10, tzinfo=UTC), datetime(2024, 2, 3, tzinfo=UTC)],
        "category": ['Café, "Crème" £', None],
        "value": [12.5, None],
    }
)
CSV = EVENTS.write_csv()
RECORDS = json.loads(EVENTS.write_json())
HEADER = "user,date,item\n"


def build_parquet(frame):
    frame.write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def build_workbook(origin=(0, 0), **sheets):
    options = {"default_date_format": "dd/mm/yy", "remove_timezone": True}
    with xlsxwriter.Workbook(buffer := io.BytesIO(), options) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for row_index, row in enumerate(rows):
                sheet.write_row(origin[0] + row_index, origin[1], row)
    return buffer.getvalue()


SHEET_ROWS = [EVENTS.columns, EVENTS.row(0), (17, *EVENTS.row(1)[1:])]
FILE_CONTENTS = {
    "csv": CSV,
    "tabs": EVENTS.write_csv(separator="\t"),
    "bars, all quoted": EVENTS.write_csv(separator="|", quote_style="always"),
    "semicolons and decimal commas": "sep=;\n"
    + EVENTS.write_csv(separator=";", decimal_comma=True),
    "title and empty rows": "Sales; 2024\n\n" + CSV.replace("\n", "\n\n") + ",,,,\n",
    "cp1252 with crlf": CSV.replace("\n", "\r\n").encode("cp1252"),
    "cr line endings": CSV.replace("\n", "\r").rstrip(),
    "byte-order mark": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "gzip": gzip.compress(CSV.encode()),
    "json lines": EVENTS.write_ndjson(),
    "json array": json.dumps(RECORDS, indent=2),
    "json envelope": json.dumps({"count": 2, "events": RECORDS}),
    "json gzip": gzip.compress(json.dumps({"log": RECORDS}).encode()),
    "parquet": build_parquet(EVENTS),
    "parquet of other types": build_parquet(
        EVENTS.cast(
            {"category": pl.Categorical, "value": pl.Decimal(9, 2), "user_id": pl.Binary}
        ).with_columns(
            pl.col("timestamp").dt.convert_time_zone("Asia/Tokyo").dt.cast_time_unit("ns")
        )
    ),
    "excel": build_workbook(Orders=SHEET_ROWS),
    "excel with notes": build_workbook(
        (3, 2), Notes=[["Read me"]], Empty=[], Orders=[["Sales"], *SHEET_ROWS]
    ),
}


@pytest.mark.parametrize("variant", FILE_CONTENTS)
def test_every_file_format_yields_the_same_events(read_file, variant):
    result = read_file(FILE_CONTENTS[variant])
    assert result.rows.schema == EVENT_SCHEMA
    assert result.rows.select(EVENTS.columns).equals(EVENTS)
    assert (result.rejection_codes, result.table.layout.rows) == ([], 2)


@pytest.mark.parametrize(
    "frame", [EVENTS, EVENTS.lazy(), EVENTS.to_pandas().set_index("timestamp").tz_convert("+05:30")]
)
def test_data_frames_yield_the_same_events(frame):
    [batch] = open_frame(frame, ReadOptions()).iter_batches()
    assert batch.rows.select(EVENTS.columns).equals(EVENTS)


def test_pandas_float_and_mixed_type_ids_become_text():
    frame = pd.DataFrame(
        {"user": [17850.0, None, 1.0], "sku": [71053, "D", "85A"], "date": "2024-01-31"}
    )
    [batch] = open_frame(frame, ReadOptions()).iter_batches()
    assert batch.rows.select("user_id", "item_id").rows() == [("17850", "71053"), ("1", "85A")]


@pytest.mark.parametrize("text", ["−1", "Vibi 👨‍💻 ✅", "Fuë Nüdü-Buçbônô", "12 €"])
def test_utf8_is_not_detected_as_another_encoding(read_file, text):
    assert read_file(f"{HEADER}u,2024-01-31,{text}\n").rows["item_id"].to_list() == [text]


@pytest.mark.parametrize("text", ["São João", "Niño", "Smørrebrød", "Größe", "£5", "12” – 9 €"])
@pytest.mark.parametrize("row_count", [1, 300])
def test_cp1252_is_detected(read_file, text, row_count):
    lines = "".join(f"u{n},2024-01-31,{'mug' if n % 50 else text}\n" for n in range(row_count))
    assert read_file((HEADER + lines).encode("cp1252")).rows["item_id"][0] == text


def test_multibyte_character_may_cross_the_detection_sample_boundary(read_file):
    line = "u,2024-01-31," + "茶" * 80 + "\n"
    for padding in ("", " ", "  "):
        rows = read_file(HEADER + padding + line * 4_200).rows
        assert set(rows["item_id"]) == {"茶" * 80}


def test_explicit_encoding_is_used_and_a_wrong_one_raises(read_file):
    content = f"{HEADER}u,2024-01-31,łyżka\n".encode("cp1250")
    assert read_file(content, encoding="cp1250").rows["item_id"].to_list() == ["łyżka"]
    with pytest.raises(InvalidInputError, match="--encoding"):
        read_file(content, encoding="utf-8")


def test_rejections_have_physical_line_numbers(read_file):
    lines = [
        "Report",
        HEADER.strip(),
        'a,2024-01-31,"two',
        'lines"',
        "",
        "b,2024-01-31,x,extra",
        'c,"2024-01-31,x',
        'd,2024-01-31,12" pizza',
        'e,2024-01-31,"Big" mug',
        "f,2024-01-31",
        "g,2024-01-31,a\0b",
        ",2024-01-31,x",
    ]
    result = read_file("\n".join(lines))
    assert result.rows["user_id"].to_list() == ["a", "d", "e", "f"]
    assert result.rejection_codes == [
        (6, "bad_row"),
        (7, "bad_row"),
        (11, "bad_text"),
        (12, "missing_field"),
    ]


def test_line_numbers_and_quoted_records_continue_across_blocks(read_file):
    note = '"' + ("x" * 99 + "\n") * 100 + '"'
    single_line_rows = f"p,2024-01-31,i,{'x' * 10_000}\n" * 900
    multiline_rows = f"q,2024-01-31,i,{note}\n" * 500
    text = f"user,date,item,note\n{single_line_rows}{multiline_rows}é,never,i,\n"
    result = read_file(text.encode("cp1252"))
    assert result.rows.height == 1_400
    assert result.rejection_codes == [(1 + 900 + 500 * 101 + 1, "bad_timestamp")]


def test_json_array_larger_than_one_block_is_read_completely(read_file):
    records = [{"user": n, "date": "2024-01-31", "note": "x" * 9_999} for n in range(1_000)]
    assert read_file(json.dumps(records)).rows["user_id"].to_list() == list(map(str, range(1_000)))


def test_invalid_json_record_rejects_only_itself(read_file):
    valid = {"user": "u", "date": "2024-01-31"}
    invalid = [
        valid | {"value": float("nan")},
        valid | {"user": "\ud800"},
        valid | {"user": {"a": 1}},
        [1],
    ]
    codes = ["bad_number", "bad_text", "missing_field", "bad_row"]
    assert read_file(json.dumps([valid, *invalid])).rejection_codes == list(enumerate(codes, 2))
    lines = "\n".join(map(json.dumps, [valid, *invalid])) + '\n\n{"user": '
    assert read_file(lines).rejection_codes == [*enumerate(codes, 2), (7, "bad_row")]


def test_nested_json_fields_can_be_mapped(read_file):
    record = {"userId": 5, "timestamp": 1706738700, "properties": {"sku": "s"}}
    assert (
        read_file(json.dumps(record), mapping={"item_id": "properties.sku"}).rows["item_id"][0]
        == "s"
    )


def test_workbook_line_numbers_are_sheet_row_numbers(read_file):
    assert read_file(
        build_workbook((3, 2), S=[*SHEET_ROWS, [], ["u", "view"]])
    ).rejection_codes == [(8, "missing_field")]


def test_formula_error_is_rejected_instead_of_read_as_null(read_file):
    with xlsxwriter.Workbook(buffer := io.BytesIO()) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["user", "date", "value"])
        sheet.write_row(1, 0, ["u", "2024-01-31"])
        sheet.write_formula(1, 2, "=1/0", None, "#DIV/0!")
    assert read_file(buffer.getvalue()).rejection_codes == [(2, "bad_number")]


def test_out_of_range_parquet_timestamp_rejects_only_its_row(read_file):
    timestamps = pl.Series([2**62, 1706738700000]).cast(pl.Datetime("ms"))
    content = build_parquet(pl.DataFrame({"user": ["u", "v"], "date": timestamps}))
    assert read_file(content, timezone="Asia/Tokyo").rejection_codes == [(1, "bad_timestamp")]


def test_two_matching_sheets_require_the_sheet_option(read_file):
    content = build_workbook(Old=SHEET_ROWS, New=SHEET_ROWS[:2])
    with pytest.raises(InvalidInputError, match=r"'Old', 'New'\. .*--sheet"):
        read_file(content)
    assert read_file(content, sheet="new").rows.height == 1


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("gzip", "gzip file is corrupt or truncated"),
        ("json array", "Record 2 is not valid JSON"),
        ("parquet", "Parquet file is corrupt or truncated"),
        ("excel", "not a readable workbook"),
    ],
)
def test_truncated_file_raises(read_file, variant, message):
    with pytest.raises(InvalidInputError, match=message):
        read_file(FILE_CONTENTS[variant][:-20])


@pytest.mark.parametrize("kind", ["events", "items", "users"])
@pytest.mark.parametrize("text", ["", "\n\n", ",,\n", "[]"])
def test_empty_file_raises(read_file, text, kind):
    with pytest.raises(InvalidInputError, match="empty"):
        read_file(text, kind=kind)


def test_line_over_the_length_limit_raises(read_file):
    with pytest.raises(TooLargeError, match="Line 2"):
        read_file(HEADER + "x" * 6 * MAX_LINE_LENGTH)


def _assert_complete_or_domain_error(read_file, content, **options):
    try:
        result = read_file(content, **options)
    except CoterieError as error:
        str(error).encode()  # raises if the message has a lone surrogate
        return
    assert_storable(result.rows, result.rejected, result.table.extract_catalogue())
    result.table.layout.model_dump_json()
    row_count = result.rows.height + result.rejected.height + result.guest_count
    assert row_count == result.table.layout.rows


_FRAGMENTS = st.sampled_from(
    [*',,,;""\n\n\r\0 ', "2024-01-31", "13/1/24 9:05", "1.234", "1,5", "u"]
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(_FRAGMENTS | st.text(max_size=3), max_size=30))
def test_arbitrary_text_is_read_completely_or_raises_a_domain_error(read_file, fragments):
    _assert_complete_or_domain_error(
        read_file, "user,date,price,sku,title\n" + "".join(fragments), timezone="Asia/Tokyo"
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["user", "date", "time", "price", "qty", "sku"]) | TEXTS,
            JSON_VALUES,
            max_size=3,
        ),
        max_size=3,
    )
)
def test_arbitrary_json_is_read_completely_or_raises_a_domain_error(read_file, overrides):
    records = [{"user": "u", "date": 1706738700} | override for override in overrides]
    _assert_complete_or_domain_error(read_file, json.dumps(records), timezone="Asia/Tokyo")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from(["parquet", "excel", "gzip", "utf-16"]),
    st.integers(0, 9_999),
    st.binary(max_size=4),
)
def test_corrupt_file_is_read_completely_or_raises_a_domain_error(
    read_file, variant, offset, patch
):
    content = FILE_CONTENTS[variant]
    offset %= len(content)
    _assert_complete_or_domain_error(
        read_file, content[:offset] + patch + content[offset + len(patch) :]
    )
