"""Parsing of dates, numbers and ids in files."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coterie.common.errors import InvalidInputError
from coterie.events.payloads import parse_events

TIMESTAMP = datetime(2024, 1, 31, 22, 5, tzinfo=UTC)


def build_date_csv(*dates):
    return "user;date\n" + "".join(f"u;{date}\n" for date in dates)


def build_value_csv(*values):
    return "user;date;value\n" + "".join(f"u;2024-01-31;{value}\n" for value in values)


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-31T22:05:00Z",
        "2024-01-31 23:05",
        "2024-01-31T22:05:00.000000000Z",
        "2024-01-31 17:05:00 -0500",
        "2024-02-01T03:35:00+05:30",
        "2024-01-31 22:05:00+00",
        "2024-01-31 22:05:00.000 UTC",
        "2024/1/31 23:05",
        "2024年1月31日 23:05",
        "20240131T220500Z",
        "20240131230500",
        "31/01/2024 23:05",
        "31.01.24, 23.05",
        "1/31/24 11:05 PM",
        "1/31/2024 11:05:00\u202fp.m.",
        "31-Jan-24 23:05",
        "31JAN2024:23:05:00",
        "January 31st, 2024 at 5:05pm EST",
        "Wed, 31 Jan 2024 22:05:00 GMT",
        "Wed Jan 31 2024 23:05:00 GMT+0100 (Central European Standard Time)",
        "1706738700",
        "1706738700.0",
        "1706738700000",
        "45322.9618055556",
    ],
)
def test_common_date_formats_parse_to_the_same_timestamp(read_file, text):
    assert read_file(build_date_csv(text), timezone="Europe/Paris").rows["timestamp"].to_list() == [
        TIMESTAMP
    ]


def test_twelve_am_is_midnight_and_twelve_pm_is_noon(read_file):
    rows = read_file(build_date_csv("1/31/2024 12:05 AM", "1/31/2024 12:05 PM")).rows
    assert rows["timestamp"].dt.hour().to_list() == [0, 12]


def test_date_and_time_columns_are_combined(read_file):
    rows = read_file("user,Time,Date\nu,11:05 PM,31/01/2024\n", timezone="Europe/Paris").rows
    assert rows["timestamp"].to_list() == [TIMESTAMP]


def test_time_column_does_not_override_a_full_timestamp(read_file):
    assert read_file("user,timestamp,time\nu,1706738700,10:00\n").rows["timestamp"].to_list() == [
        TIMESTAMP
    ]


def test_one_unambiguous_date_determines_the_order_of_the_column(read_file):
    result = read_file(build_date_csv(*["03/04/2024"] * 200, "03/25/2024"))
    assert result.rows["timestamp"].dt.month().unique().to_list() == [3]
    assert "dates are month-first" in result.table.layout.notes


@pytest.mark.parametrize(
    ("dates", "explicit_order", "message"),
    [
        (["01/01/2024", "03/04/2024"], None, r"Line 3: '03/04/2024'.*--date-order"),
        (["25/03/2024", "03/25/2024"], None, r"Line 2: '25/03/2024'.*line 3.*--date-order"),
        (["24-01-05", "24-01-06"], None, r"Line 2: '24-01-05'.*--date-order ymd"),
        (["03/04/2024", "25/04/2024"], "mdy", r"Line 3: '25/04/2024'.*--date-order dmy"),
    ],
)
def test_ambiguous_or_contradictory_date_order_raises(read_file, dates, explicit_order, message):
    with pytest.raises(InvalidInputError, match=message):
        read_file(build_date_csv(*dates), date_order=explicit_order)


@pytest.mark.parametrize(
    ("order", "expected"), [("dmy", "2005-04-03"), ("mdy", "2005-03-04"), ("ymd", "2003-04-05")]
)
def test_date_order_option_resolves_ambiguous_dates(read_file, order, expected):
    assert (
        str(read_file(build_date_csv("03/04/05"), date_order=order).rows["timestamp"][0].date())
        == expected
    )


@pytest.mark.parametrize("timezone", ["UTC", "America/New_York"])
def test_invalid_and_out_of_range_dates_reject_only_their_rows(read_file, timezone):
    invalid_dates = [
        "2024-02-30",
        "1970-01-01",
        "0001-01-01",
        "9999-12-31",
        "01/01/0001",
        "1e300",
        "nan",
        "45000",
    ]
    result = read_file(build_date_csv(1706738700, 1706738701, *invalid_dates), timezone=timezone)
    assert result.rows.height == 2
    assert result.rejection_codes == [(line, "bad_timestamp") for line in range(4, 12)]


@pytest.mark.parametrize("local_time", ["2024-03-10 02:30:00", "2024-11-03 01:30:00"])
def test_files_and_requests_agree_on_daylight_saving_transitions(read_file, local_time):
    event = {"user_id": "u", "event_type": "view", "timestamp": local_time}
    request_rows = parse_events([event], "America/New_York").rows
    assert request_rows.height == 1
    assert read_file(json.dumps([event]), timezone="America/New_York").rows.equals(request_rows)


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    st.lists(st.datetimes(datetime(1991, 1, 1), datetime(2025, 1, 1)), min_size=1),  # noqa: DTZ001
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%d.%m.%y %I:%M:%S %p", "%b %d, %Y %H:%M:%S"]),
)
def test_formatted_dates_round_trip(read_file, timestamps, date_format):
    texts = [timestamp.strftime(date_format) for timestamp in timestamps]
    expected = [timestamp.replace(microsecond=0, tzinfo=UTC) for timestamp in timestamps]
    assert (
        read_file(build_date_csv(*texts), date_order="dmy").rows["timestamp"].to_list() == expected
    )


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1,234.50", "$12", "US$ 3.5", "12.5 EUR", "1.2E+03"], [1234.5, 12, 3.5, 12.5, 1200]),
        (["1.234,50", "12,5 €", "1\u00a0234,5", "1.234", "12,-"], [1234.5, 12.5, 1234.5, 1234, 12]),
        (["(3.50)", "3.50-", "−3.5", "-£3.50", "$-3.5", "($3.50)"], [-3.5] * 6),
        (["1'234.5", "1,23,456.5", "1,234", "0.125"], [1234.5, 123456.5, 1234, 0.125]),
        (["n/a", "-", "", "NULL"], [None] * 4),
    ],
)
def test_numbers_are_parsed_with_the_decimal_mark_of_their_column(read_file, texts, expected):
    assert read_file(build_value_csv(*texts)).rows["value"].to_list() == expected


def test_ambiguous_decimal_mark_requires_the_decimal_option(read_file):
    with pytest.raises(InvalidInputError, match=r"Line 3: '1\.234'.*--decimal"):
        read_file(build_value_csv("5", "1.234"))
    assert read_file(build_value_csv("1.234"), decimal=",").rows["value"].to_list() == [1234]
    assert read_file(build_value_csv("1.234"), decimal=".").rows["value"].to_list() == [1.234]


def test_json_number_in_a_text_column_is_not_ambiguous(read_file):
    records = [{"user": "u", "date": "2024-01-31", "value": value} for value in (1.234, "12,5")]
    assert read_file(json.dumps(records)).rows["value"].to_list() == [1.234, 12.5]


def test_invalid_numbers_reject_only_their_rows(read_file):
    result = read_file(build_value_csv("1.5", "NaN", "inf", "#DIV/0!", "about 5", "1.2.3", "5%"))
    assert result.rejection_codes == [(line, "bad_number") for line in range(3, 9)]


def test_ids_are_preserved_as_text(read_file):
    ids = ["007", "NA", "1e5", "7.0", "a/b c", "顧客"]
    rows = read_file("user,date\n" + "".join(f"{user_id},2024-01-31\n" for user_id in ids)).rows
    assert rows["user_id"].to_list() == ids


@pytest.mark.parametrize("wrapped_id", ["17850.0", '="17850"', "'17850"])
def test_wrapped_ids_are_unwrapped(read_file, wrapped_id):
    assert (
        read_file(f"user,date\n{wrapped_id},2024-01-31\n,2024-01-31\n").rows["user_id"][0]
        == "17850"
    )


def test_id_rounded_by_a_spreadsheet_is_rejected(read_file):
    assert read_file("user,date,sku\nu,2024-01-31,4.71009E+12\n").rejection_codes == [(2, "bad_id")]
