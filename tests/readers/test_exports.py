"""Exports of shops, marketplaces, payment services and analytics tools. The rows are made up."""

import json

import pytest

from coterie.common.errors import InvalidInputError
from coterie.events.schemas import ORDER_SCOPE

GA4_EVENT = {"event_date": "20250401", "event_timestamp": "1743498000000000"}
AMPLITUDE_EVENT = {
    "amplitude_id": 9,
    "device_id": "d1",
    "event_time": "2025-04-01 09:00:00.000000",
    "client_event_time": "2025-04-01 09:00:01.000000",
    "server_upload_time": "2025-04-01 09:00:02.000000",
    "event_id": 1,
    "session_id": 1743498000000,
}
EXPORTS = {
    "amazon": (
        "order-id\torder-item-id\tpurchase-date\tpayments-date\tbuyer-email\tbuyer-name\tsku\t"
        "product-name\tquantity-purchased\tcurrency\titem-price\titem-tax\tshipping-price\n"
        "1-1\t71\t2025-04-01T09:00:00Z\t2025-04-02T09:00:00Z\ta@x.org\tAna\tMUG\tMug\t2\tUSD\t"
        "20.00\t1.00\t4.00\n",
        [("a@x.org", "purchase", "MUG", 20)],
    ),
    "square": (
        "Date,Time,Time Zone,Category,Item,Qty,Price Point Name,SKU,Gross Sales,Discounts,"
        "Net Sales,Tax,Transaction ID,Payment ID,Event Type,Customer ID,Customer Name\n"
        "2025-04-01,09:00:00,UTC,Tea,Mug,2.0,Regular,MUG,$20.00,-$2.00,$18.00,$1.00,t1,p1,"
        "Payment,C1,Ana\n"
        "2025-04-01,09:00:00,UTC,Tea,Pot,1.0,Regular,,$30.00,$0.00,$30.00,$1.00,t1,p1,"
        "Payment,C1,Ana\n"
        "2025-04-02,09:00:00,UTC,Tea,Mug,-1.0,Regular,MUG,-$10.00,$1.00,-$9.00,$0.00,t2,p2,"
        "Refund,C1,Ana\n",
        [("C1", "Payment", "MUG", 18), ("C1", "Payment", "Pot", 30), ("C1", "Refund", "MUG", -9)],
    ),
    "ebay": (
        ",,,\nSales Record Number,Order Number,Buyer Username,Buyer Name,Item Number,Item Title,"
        "Custom Label,Quantity,Sold For,Shipping And Handling,Total Price,Sale Date,Paid On Date\n"
        "1,11-1,ana1,Ana,901,Mug,,2,$10.00,$4.00,$24.00,Apr-01-25,Apr-02-25\n"
        "2,11-2,bo2,Bo,,,,2,$40.00,$5.00,$45.00,Apr-03-25,Apr-03-25\n"
        "2,11-2,bo2,,901,Mug,,1,$10.00,,,Apr-03-25,\n"
        "2,11-2,bo2,,902,Pot,,1,$30.00,,,Apr-03-25,\n"
        "\n2,record(s) downloaded,\n",
        [
            ("ana1", "purchase", "901", 20),
            ("bo2", "purchase", "901", 10),
            ("bo2", "purchase", "902", 30),
        ],
    ),
    "amplitude": (
        [
            AMPLITUDE_EVENT
            | {"user_id": None, "event_type": "view", "event_properties": {"$productId": "MUG"}},
            AMPLITUDE_EVENT
            | {
                "user_id": "ana",
                "event_type": "revenue_amount",
                "event_properties": {
                    "$productId": "MUG",
                    "$price": 10,
                    "$quantity": 2,
                    "$revenue": 20,
                },
            },
        ],
        [("d1", "view", "MUG", None), ("ana", "purchase", "MUG", 20)],
    ),
    "squarespace": (
        "Order ID,Email,Financial Status,Subtotal,Amount Refunded,Total,Created at,"
        "Lineitem quantity,Lineitem name,Lineitem price,Lineitem sku\n"
        "1,a@x.org,PAID,40,5,45,3/14/2025 10:05,1,Mug,10,MUG\n1,,,,,,,1,Pot,30,POT\n",
        [
            ("a@x.org", "purchase", "MUG", 10),
            ("a@x.org", "purchase", "POT", 30),
            ("a@x.org", "return", None, -5),
        ],
    ),
    "tiktok": (
        "Order ID,Order Status,SKU ID,Seller SKU,Quantity,SKU Subtotal After Discount,Order Amount,"
        "Created Time,Buyer Username\nUnique order ID.,Order status.,,,,,,Created time.,\n"
        "51,Completed,17,MUG,1,10,45,03/14/2025 10:05:00 AM,ana\n"
        "51,Completed,18,POT,1,30,45,03/14/2025 10:05:00 AM,ana\n",
        [("ana", "purchase", "MUG", 10), ("ana", "purchase", "POT", 30)],
    ),
    "ga4": (
        [
            GA4_EVENT | {"event_name": "page_view", "user_pseudo_id": "2.2", "items": []},
            GA4_EVENT
            | {
                "event_name": "purchase",
                "user_id": "ana",
                "user_pseudo_id": "1.1",
                "event_params": [{"key": "value", "value": {"int_value": 45}}],
                "ecommerce": {"purchase_revenue": 40, "transaction_id": "T1"},
                "items": [
                    {"item_id": "MUG", "price": 10, "quantity": "2"},
                    {"item_id": "POT", "price": 20, "quantity": "1"},
                ],
            },
        ],
        [
            ("2.2", "page_view", None, None),
            ("ana", "purchase", "MUG", 20),
            ("ana", "purchase", "POT", 20),
        ],
    ),
    "mixpanel": (
        [
            {
                "event": "Purchase",
                "properties": {"time": 1743498001, "distinct_id": "ana", "sku": "A", "price": 10},
            }
        ],
        [("ana", "Purchase", "A", 10)],
    ),
    "snowplow": (
        "event_id,domain_userid,user_id,derived_tstamp,event,tr_orderid,tr_total,ti_orderid,ti_sku,"
        "ti_price,ti_quantity\ne1,d1,,2025-04-01,transaction,T,25,,,,\n"
        "e2,d1,,2025-04-01,transaction_item,,,T,MUG,10,2\n",
        [("d1", "order_updated", None, 25), ("d1", "purchase", "MUG", 20)],
    ),
    "klaviyo": (
        "id,person_id,timestamp,metric_id,type,property_value,property_sku\n"
        "e1,ana,2025-03-14,m2,Placed Order,10,\ne2,ana,2025-03-14,m3,Ordered Product,10,MUG\n",
        [("ana", "order_updated", None, 10), ("ana", "Ordered Product", "MUG", 10)],
    ),
    "klaviyo without lines": (
        "id,person_id,timestamp,metric_id,type,property_value\n"
        "e1,ana,2025-03-14,m,Placed Order,10\n",
        [("ana", "Placed Order", None, 10)],
    ),
    "gorse": (
        "feedback_type,user_id,item_id,value,time_stamp\n"
        "read,bo,MUG,3,2025-03-20 17:00:00 +0800 CST\n",
        [("bo", "read", "MUG", None)],
    ),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_is_read_without_options(read_events, name):
    content, expected = EXPORTS[name]
    assert read_events(content) == expected


def test_segment_archive_is_translated_with_its_traits_and_links(read_file):
    ids = {"userId": "ana", "anonymousId": "a1"}
    products = [{"product_id": "MUG", "name": "Mug", "price": 10, "quantity": 2}]
    messages = [
        ids | {"type": "identify", "timestamp": "2025-04-01", "traits": {"tier": "gold"}},
        ids
        | {
            "type": "track",
            "event": "Order Completed",
            "originalTimestamp": "2025-04-01T09:00:00Z",
            "sentAt": "2025-04-01T09:00:01Z",
            "properties": {"order_id": "T1", "revenue": 18, "products": products},
        },
        ids | {"type": "track", "event": "Product Viewed"},
    ]
    result = read_file("\n".join(map(json.dumps, messages)))
    assert result.rows.select("item_id", "value", "scope").rows() == [("MUG", 18, ORDER_SCOPE)]
    assert str(result.rows["timestamp"][0]) == "2025-04-01 09:00:00+00:00"
    assert result.rejection_codes == [(3, "bad_timestamp")]
    assert result.table.extract_catalogue().rows() == [("MUG", "Mug", None)]
    assert result.table.extract_traits().rows() == [("ana", "tier", "gold")]
    assert result.table.extract_links().rows() == [("a1", "ana")]


def test_account_statement_with_two_parties_raises(read_file):
    text = (
        "Date,Type,Status,Gross,Fee,Net,From Email Address,To Email Address,Transaction ID\n"
        "04/21/2025,Express Checkout Payment,Completed,20.00,-1.00,19.00,a@x.org,shop@x.org,T1\n"
    )
    with pytest.raises(InvalidInputError, match="'From Email Address' and 'To Email Address'"):
        read_file(text)
    mapping = {"user_id": "From Email Address"}
    with pytest.raises(InvalidInputError, match="'Express Checkout Payment'"):
        read_file(text, mapping=mapping)
    assert read_file(text, mapping=mapping | {"event_type": ""}).rows["value"].to_list() == [20]
