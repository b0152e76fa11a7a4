"""Line values of orders and refunds: net of discounts, and without tax and shipping."""

from collections.abc import Iterable, Sequence
from typing import Any

from coterie.common.errors import InvalidInputError
from coterie.common.limits import MAX_NUMBER
from coterie.events.allocation import allocate_total
from coterie.events.coercion import MONEY_DECIMALS, parse_number

_NET_TOTAL_KEYS = ("revenue", "subtotal")
_GROSS_TOTAL_KEYS = ("total", "value")  # these include tax and shipping
TOTAL_KEYS = _NET_TOTAL_KEYS + _GROSS_TOTAL_KEYS
_FLOAT_TOLERANCE = 10.0**-MONEY_DECIMALS
_TOLERANCE_PER_LINE = 0.0101  # a shop may round each discounted line to a cent


def parse_number_field(fields: dict[str, Any], key: str, is_strict: bool) -> float | None:
    """Return the number under `key`, or None. A non-numeric value raises only if `is_strict`."""
    value = fields.get(key)
    if value is None or type(value) is float:
        return value
    try:
        return parse_number(value)
    except InvalidInputError as error:
        if is_strict:
            raise InvalidInputError(f"{key} {error}", error.code) from None
        return None


def parse_first_number(
    fields: dict[str, Any], keys: tuple[str, ...], is_strict: bool
) -> float | None:
    """Return the first number under `keys`. A non-numeric value raises only if `is_strict`."""
    for key in keys:
        if key in fields and (number := parse_number_field(fields, key, is_strict)) is not None:
            return number
    return None


def parse_order_amount(order: dict[str, Any], is_refund: bool) -> float | None:
    """Return the amount that `order` states, without tax and shipping; for a refund, its magnitude.

    Return None if it states none, and raise InvalidInputError if it is not a number.
    """
    amount = parse_first_number(order, _NET_TOTAL_KEYS, is_strict=True)
    if amount is not None:
        return abs(amount) if is_refund else amount
    total = parse_first_number(order, _GROSS_TOTAL_KEYS, is_strict=True)
    if total is None:
        return None
    charges = sum(abs(_parse_optional_amount(order, key) or 0) for key in ("tax", "shipping"))
    return _deduct_amount(abs(total) if is_refund else total, charges)


def is_sum_unadjusted(order: dict[str, Any], values: Iterable[Any]) -> bool:
    """Return True only if `compute_net_values` would not change the `values` of a purchase.

    This is the fast path for priced products without a discount.
    """
    discount, revenue, subtotal = order.get("discount"), order.get("revenue"), order.get("subtotal")
    try:
        line_total: float = sum(values)
        return (
            (not discount or float(discount) == 0)
            and (revenue is None or 0 < line_total <= float(revenue) + _FLOAT_TOLERANCE)
            and (subtotal is None or abs(float(subtotal) - line_total) <= _FLOAT_TOLERANCE)
        )
    except (TypeError, ValueError, OverflowError):  # a value is None, or an amount is no number
        return False


def compute_net_values(
    order: dict[str, Any],
    values: Sequence[float | None],
    quantities: Sequence[float | None],
    is_refund: bool,
) -> Sequence[float | None]:
    """Return the line `values`, adjusted to the amounts that `order` states.

    A value is None for a line without a price, and stays None if `order` states no amount. A
    refund's values are magnitudes. Raise InvalidInputError if a needed amount is not a number.
    """
    priced_values = [value for value in values if value is not None]
    if not all(abs(value) <= MAX_NUMBER for value in priced_values):
        return values  # validation rejects them, which an allocation could prevent
    line_total = round(sum(priced_values), MONEY_DECIMALS)
    unit_counts = [1.0 if quantity is None else abs(quantity) for quantity in quantities]
    if len(priced_values) == len(values):
        if is_refund:
            net_total = _select_refund_total(order, line_total)
        else:
            net_total = _select_purchase_total(order, line_total, len(values))
        if net_total == line_total:
            return values
        return allocate_total(net_total, values if line_total else unit_counts)

    amount = parse_order_amount(order, is_refund)
    if amount is None:
        return values
    if priced_values and amount < line_total:  # nothing remains for the lines without a price
        net_total = _select_refund_total(order, line_total) if is_refund else amount
        if net_total == line_total:
            return [value or 0.0 for value in values]
        return allocate_total(net_total, values)
    weights = [count for count, value in zip(unit_counts, values, strict=True) if value is None]
    shares = iter(allocate_total(amount - line_total, weights))
    return [next(shares) if value is None else value for value in values]


def _select_purchase_total(order: dict[str, Any], line_total: float, line_count: int) -> float:
    """Return the net amount of an order whose lines all have a price and add up to `line_total`."""
    discount = abs(_parse_optional_amount(order, "discount") or 0)
    discounted_total = _deduct_amount(line_total, discount)
    revenue = _parse_optional_amount(order, "revenue")
    subtotal = _parse_optional_amount(order, "subtotal")
    tolerance = _TOLERANCE_PER_LINE * line_count
    # In Segment's own example, `revenue` is before the discount and `subtotal` is after it.
    if subtotal is not None and abs(subtotal - discounted_total) <= tolerance:
        return subtotal
    # An amount above `line_total` includes tax or shipping.
    if revenue is not None and revenue >= 0 and (revenue <= line_total or line_total == 0):
        return revenue
    if subtotal is not None and 0 <= subtotal <= line_total:
        return subtotal
    return discounted_total


def _select_refund_total(order: dict[str, Any], line_total: float) -> float:
    """Return `line_total`, or the magnitude of `revenue` if that is lower."""
    revenue = _parse_optional_amount(order, "revenue")
    return line_total if revenue is None else min(abs(revenue), line_total)


def _parse_optional_amount(order: dict[str, Any], key: str) -> float | None:
    """Return the valid number under `key`, or None: `shipping: "express"` must reject no order."""
    amount = parse_number_field(order, key, is_strict=False)
    return amount if amount is not None and abs(amount) <= MAX_NUMBER else None


def _deduct_amount(total: float, deduction: float) -> float:
    """Return `total` less `deduction`, but not below 0. A negative `total` is unchanged."""
    return max(round(total - deduction, MONEY_DECIMALS), 0.0) if total > 0 else total
