"""Converts amounts to the one currency in which they are summed."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from coterie.events.roles import EventRole, get_event_role

AmountCounts = Counter[tuple[str, str]]  # events with a value, by (currency, event_type)

# Of equally frequent currencies, the default is the first of these, else the first by name.
_PREFERRED_CURRENCIES = ("USD", "EUR", "GBP")


@dataclass(frozen=True)
class CurrencyConverter:
    """An amount without a currency is taken to be in `currency`."""

    currency: str | None  # None if no amount names one
    rates: Mapping[str, float]  # units of `currency` for one unit
    is_identity: bool  # whether every amount in the data is in `currency` already

    def convert_values(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return `events` with `value` in `currency`, or null where there is no rate."""
        if "currency" not in events.columns or events["currency"].null_count() == len(events):
            return events
        rates = {
            name: self.rates.get(normalize_currency(name))
            for name in events["currency"].drop_nulls().unique()
        }
        if all(rate == 1 for rate in rates.values()):
            return events
        rate = pl.col("currency").replace_strict(rates, default=None, return_dtype=pl.Float64)
        return events.with_columns(
            pl.col("value") * pl.when(pl.col("currency").is_null()).then(1).otherwise(rate)
        )

    def count_unconverted(
        self, counts: AmountCounts, roles: Mapping[str, EventRole]
    ) -> dict[str, int]:
        """Return the number of purchases and returns in each currency that has no rate."""
        unconverted = Counter(
            {
                key: count
                for key, count in counts.items()
                if normalize_currency(key[0]) not in self.rates
            }
        )
        return dict(_count_revenue_amounts(unconverted, roles).most_common())


def create_converter(
    counts: AmountCounts,
    currency: str | None,
    exchange_rates: Mapping[str, float],
    roles: Mapping[str, EventRole],
) -> CurrencyConverter:
    """Return a converter for the currencies in `counts`.

    Without a `currency`, it is the most frequent one that has no exchange rate other than 1.
    """
    if currency is None:
        frequencies = _count_revenue_amounts(counts, roles)
        candidates = sorted({normalize_currency(name) for name, _ in counts}, key=_rank_for_ties)
        currency = max(
            (name for name in candidates if exchange_rates.get(name, 1) == 1),
            key=lambda name: frequencies[name],
            default=None,
        )
    rates = {**exchange_rates, currency or "": 1.0}
    return CurrencyConverter(
        currency, rates, all(rates.get(normalize_currency(name)) == 1 for name, _ in counts)
    )


def count_frame_amounts(events: pl.DataFrame) -> AmountCounts:
    if events["currency"].null_count() == len(events):
        return Counter()
    counts = events.drop_nulls(["currency", "value"]).group_by("currency", "event_type").len()
    return Counter({(currency, event_type): count for currency, event_type, count in counts.rows()})


def describe_unconverted(unconverted: Mapping[str, int]) -> str:
    """Return a sentence about the result of `count_unconverted`."""
    counts = [f"{count:,} in {currency}" for currency, count in unconverted.items()]
    listed = ", ".join(counts[:5]) + (f" and {len(counts) - 5} more currencies" * (len(counts) > 5))
    return f"amounts without an exchange rate are left out of sums ({listed}): set exchange_rates"


def normalize_currency(name: str) -> str:
    return name.strip().upper()


def _count_revenue_amounts(counts: AmountCounts, roles: Mapping[str, EventRole]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (currency, event_type), count in sorted(counts.items()):
        if get_event_role(event_type, roles) in ("purchase", "return"):
            totals[normalize_currency(currency)] += count
    return totals


def _rank_for_ties(name: str) -> tuple[int, str]:
    return (*_PREFERRED_CURRENCIES, name).index(name), name
