"""Statuses, orders over several rows, and the user of a row, in files without a known layout."""

import pytest

from coterie.events.schemas import ITEM_SCOPE, ORDER_SCOPE

DAY = "2025-03-14"
SALE, REVERSAL = [("u", "purchase", "A", 10)], [("u", "return", "A", -10)]
UNPAID = [("u", "checkout", "A", None)]


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("status", "completed", SALE),
        ("status", "Return requested", SALE),
        ("status", "wc-cancelled", SALE + REVERSAL),
        ("Order Status", "Storniert", SALE + REVERSAL),
        ("state", "Failed", UNPAID),
        ("state", "Texas", SALE),
        ("status,payment_status", "shipped,refunded", SALE + REVERSAL),
        ("is_cancelled", "true", SALE + REVERSAL),
        ("is_cancelled", "0", SALE),
        ("returned", "Yes", SALE + REVERSAL),
        ("cancelled_at", DAY, SALE + REVERSAL),
        ("paid", "false", UNPAID),
        ("Amount Refunded", "0.00", SALE),
        ("status,Amount Refunded", "Refunded,10", SALE + REVERSAL),
        ("status,Amount Refunded", "Refunded,4", [*SALE, ("u", "return", None, -4)]),
    ],
)
def test_status_decides_what_a_purchase_becomes(read_events, columns, cells, expected):
    assert read_events(f"user,date,sku,amount,{columns}\nu,{DAY},A,10,{cells}\n") == expected


def test_status_affects_only_purchases(read_events):
    text = f"user,date,event,status\nu,{DAY},view,failed\nu,{DAY},refund,refunded\n"
    assert [row[1] for row in read_events(text)] == ["view", "refund"]


def test_only_unpaid_lines_and_returns_have_a_scope(read_file):
    text = f"user,date,order_id,value,status\nu,{DAY},1,5,failed\nu,{DAY},2,5,cancelled\n"
    assert read_file(text).rows["scope"].to_list() == [ITEM_SCOPE, None, ORDER_SCOPE]


def test_later_lines_inherit_the_user_date_and_status(read_events):
    text = f"order_id,user,date,status,sku,price\n1,u,{DAY},failed,A,10\n1,,,,A,10\n"
    assert read_events(text + f"2,u,{DAY},paid,A,4\n2,,,,B,6\n")[1:] == [
        *UNPAID,
        ("u", "purchase", "A", 4),
        ("u", "purchase", "B", 6),
    ]


@pytest.mark.parametrize(
    ("name", "amounts", "expected"),
    [
        ("grand_total", [9, 9, 3, 3, 6, 6], [3, 6, 1, 2, 2, 4]),
        ("amount", [9, 9, 3, 3, 6, 6], [3, 6, 1, 2, 2, 4]),
        ("amount", [9, 9, 3, 4, 6, 6], [9, 9, 3, 4, 6, 6]),
        ("amount", [5] * 6, [5] * 6),
        ("line_total", [9, 9, 3, 3, 6, 6], [9, 9, 3, 3, 6, 6]),
    ],
)
def test_repeated_order_total_is_shared_by_quantity(read_events, name, amounts, expected):
    lines = (f"u,{DAY},o{i // 2},S{i % 2},{i % 2 + 1},{x}\n" for i, x in enumerate(amounts))
    rows = read_events(f"user,date,order_id,sku,qty,{name}\n" + "".join(lines))
    assert [row[3] for row in rows] == expected


@pytest.mark.parametrize(
    ("prices", "expected"), [([{"price": 4}, {"price": 6}], [4, 6]), ([{}, {}], [6, 6])]
)
def test_json_order_becomes_one_event_for_each_line(read_events, prices, expected):
    lines = [{"id": 9, "sku": sku} | price for sku, price in zip("AB", prices, strict=True)]
    order = {"customer": {"id": 5}, "created_at": DAY, "total_price": 12, "line_items": lines}
    assert read_events([order]) == [
        ("5", "purchase", sku, value) for sku, value in zip("AB", expected, strict=True)
    ]


def test_json_event_without_lines_keeps_its_own_item(read_events):
    event = {"user": "u", "date": DAY}
    view = event | {"event": "view", "sku": "B"}
    purchase = event | {"event": "purchase", "items": [{"sku": "A", "price": 10}]}
    assert read_events([view, purchase]) == [("u", "view", "B", None), *SALE]


@pytest.mark.parametrize("placeholder", ["0", "", "undefined", "Guest", "[object Object]", "None"])
def test_placeholder_user_is_the_email_or_else_a_guest(read_file, placeholder):
    rows = f"{placeholder},a@x.org,{DAY},1\n{placeholder},,{DAY},2\n7,b@x.org,{DAY},3\n"
    result = read_file("customer_id,email,date,order_id\n" + rows)
    assert (result.rows["user_id"].to_list(), result.guest_count) == (["a@x.org", "7"], 1)


def test_user_zero_is_kept_in_a_log_without_orders(read_events):
    assert read_events(f"user,date,sku\n0,{DAY},A\n") == [("0", "interaction", "A", None)]


def test_placeholder_order_id_and_shared_event_id_are_not_used(read_file):
    rows = read_file(f"user,date,order_id,event_id\nu,{DAY},NA,7\nv,{DAY},o1,7\n").rows
    assert rows.select("order_id", "event_id").rows() == [(None, None), ("o1", None)]


def test_price_that_grows_with_the_quantity_is_the_line_value(read_events):
    lines = ["A,1,10", "A,2,20", "B,1,4", "B,3,12"]
    text = "user,date,sku,qty,price\n" + "".join(f"u,{DAY},{line}\n" for line in lines)
    assert [row[3] for row in read_events(text)] == [10, 20, 4, 12]


@pytest.mark.parametrize(("amount", "expected"), [(10, [4, 6]), (3, [3, 4, 6])])
def test_row_without_an_item_is_left_out_only_if_it_totals_the_order(read_events, amount, expected):
    text = f"order_id,user,date,sku,amount\n1,u,{DAY},,{amount}\n1,,,A,4\n1,,,B,6\n"
    assert [row[3] for row in read_events(text)] == expected


def test_total_that_differs_within_an_order_is_the_line_value(read_events):
    text = f"user,date,order_id,sku,qty,price,total\nu,{DAY},1,A,2,5,9\nu,{DAY},1,B,1,5,4\n"
    assert [row[3] for row in read_events(text)] == [9, 4]
