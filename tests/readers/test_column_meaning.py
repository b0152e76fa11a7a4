"""Mapping by a column's name and values, questions about unused columns, and kinds of file."""

import re

import pytest

from coterie.common.errors import InvalidInputError
from coterie.readers import detect_file_kind

DAY = "2025-03-14"


@pytest.mark.parametrize(
    ("field", "name", "cell"),
    [
        ("value", "tran_amount", "5"),
        ("value", "total_amt", "5"),
        ("value", "spent", "5"),
        ("value", "dollar_value", "5"),
        ("value", "Gesamtbetrag", "5"),
        ("value", "实付金额", "5"),
        ("unit_price", "list_price", "5"),
        ("unit_price", "UNITPRICE", "5"),
        ("quantity", "Quantité", "5"),
        ("category", "sku_category", "K"),
        ("category", "category_name_1", "K"),
        ("event_type", "feedback_type", "read"),
        ("event_type", "ecommerce_action_type", "product_view"),
        ("item_id", "itemDescription", "pears"),
        ("order_id", "Order #", "7"),
    ],
)
def test_column_is_recognised_by_its_words(read_file, field, name, cell):
    fields = read_file(f"Member_number,tran_date,{name}\nu,{DAY},{cell}\n").table.layout.fields
    assert (fields["user_id"], fields["timestamp"], fields[field]) == (
        "Member_number",
        "tran_date",
        name,
    )


@pytest.mark.parametrize(
    ("text", "field", "expected"),
    [
        (f"user,timestamp,date\nu,14,{DAY}\n", "timestamp", "date"),
        (f"user,ship_date,birth_date,date,sku\nu,{DAY},{DAY},{DAY},A\n", "timestamp", "date"),
        (f"user,date,sku,Listing ID,product\nu,{DAY},,8,x\n", "item_id", "Listing ID"),
        (f"user,date,order_id,item_id,sku\nu,{DAY},1,91,A\nu,{DAY},2,92,A\n", "item_id", "sku"),
        (
            f"user_id,customer_id,email,date,sku\n7,1,a@x.org,{DAY},A\n7,2,b@x.org,{DAY},A\n",
            "user_id",
            "customer_id",
        ),
        (f"user_id,customer_id,date\n7,1,{DAY}\n8,2,{DAY}\n", "user_id", "user_id"),
    ],
)
def test_values_decide_between_columns(read_file, text, field, expected):
    assert read_file(text).table.layout.fields[field] == expected


@pytest.mark.parametrize(
    ("text", "message", "mapping"),
    [
        (
            f"user_id,customer_id,date\n7,1,{DAY}\n7,2,{DAY}\n",
            "'user_id' and 'customer_id' are equally plausible",
            {"user_id": "customer_id"},
        ),
        (f"user,date,takings\nu,{DAY},$5.00\n", "as value.*'takings'", {"value": ""}),
        (f"user,date,ticket_cash\nu,{DAY},5.50\n", "as value.*'ticket_cash'", {"value": ""}),
        (f"user,date,deal_amount\nu,{DAY},5\n", "as value.*'deal_amount'", {"value": ""}),
        (f"user,date,amount_incl_tax\nu,{DAY},5\n", "as value.*'amount_incl_tax'", {"value": ""}),
        (f"user,date,amount (cents)\nu,{DAY},5\n", "as value.*cents", {"value": ""}),
        (f"user,date,price,page\nu,{DAY},5,/a\n", "'page' suggests views", {"event_type": ""}),
        (f"user,date,price,step\nu,{DAY},5,view\n", "as event_type.*'step'", {"event_type": ""}),
        (f"user,date,amount,stage\nu,{DAY},5,failed\n", "as status.*'stage'", {"status": "stage"}),
        (f"user,date,amount,type\nu,{DAY},5,RECURRING\n", "'RECURRING'", {"event_type": ""}),
        (
            f"user,date,order_id,sku,total\nu,{DAY},1,A,5\nu,{DAY},1,B,5\nu,{DAY},2,A,3\n",
            "'total' has the same amount on every line of order '1'",
            {"order_total": "total"},
        ),
    ],
)
def test_uncertain_column_raises_until_it_is_mapped(read_file, text, message, mapping):
    with pytest.raises(InvalidInputError, match=message) as error:
        read_file(text)
    assert "--" not in re.split(r"\. (?=[^.]*\.$)", str(error.value))[0]
    assert read_file(text, mapping=mapping).rows.height


def test_unrelated_columns_raise_no_question(read_file):
    text = f"user,date,sku,rating,tax,channel,segment\nu,{DAY},A,4.5,1.20,search,Returning\n"
    assert read_file(text).table.layout.unused == ["rating", "tax", "channel", "segment"]


def test_numeric_event_types_point_to_event_roles(read_file):
    notes = read_file(f"user,date,action_type\nu,{DAY},2\n").table.layout.notes
    assert any("event_roles" in note for note in notes)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("6-17", "timestamp has no year: '6-17' in column 'Day'"),
        (
            "1900-01-01",
            "timestamp is before 1990 or more than 2 days in the future: '1900-01-01' in column "
            "'Day'",
        ),
    ],
)
def test_rejection_names_the_value_and_the_column(read_file, cell, message):
    assert read_file(f"user,Day,sku\nu,{cell},A\n").rejected["message"].to_list() == [message]


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"Customer ID,Email,Created At\n1,a@x.org,{DAY}\n", "users"),
        (f"id,First Name,Email,Total Spent,Created At\n1,A,a@x.org,9.50,{DAY}\n", "users"),
        (
            f"customer_id,email,total_revenue,orders_count,created_at\n1,a@x.org,9,2,{DAY}\n",
            "users",
        ),
        (f"customer_id,first_name,created_at,last_order_id\n1,A,{DAY},7\n", "users"),
        ("household_id,age,income\n1,19-24,Under 15K\n", "users"),
        (f"sku,name,price,created_at\nA,Mug,5,{DAY}\n", "items"),
        ("id,title,category\n1,Mug,Kitchen\n", "items"),
        (f"user_id,date\n1,{DAY}\n", "events"),
        (f"email,created_at,total\na@x.org,{DAY},5\n", "events"),
        (f"user_id,first_name,created_at,sku\n1,A,{DAY},A\n", "events"),
        ("1,2,3\n", "events"),
        ("", "events"),
    ],
)
def test_file_kind_is_detected(tmp_path, read_file, text, kind):
    (path := tmp_path / "file").write_text(text)
    assert detect_file_kind(path, tmp_path / "temp") == kind
    if kind != "events":
        with pytest.raises(InvalidInputError, match=f"--{kind}"):
            read_file(text)


def test_total_row_and_markdown_fence_are_not_items(read_file):
    result = read_file("```csv\nsku,title\nA,Mug\nTotal,\n```\n", kind="items")
    assert (result.rows["item_id"].to_list(), result.rejection_codes) == (["A"], [(4, "bad_row")])
