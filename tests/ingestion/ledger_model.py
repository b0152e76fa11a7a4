"""A reference model of revenue. It keeps every fact, and computes each total from scratch."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class File:
    lines: tuple  # (user_id, order_id, item_id, value)
    returns: tuple  # (user_id, order_id, day, amount)

    @property
    def user_ids(self):
        return {row[0] for row in (*self.lines, *self.returns)}


@dataclass
class LedgerModel:
    imports: dict = field(default_factory=dict)  # import id -> File, in order
    sent_lines: list = field(default_factory=list)  # (user_id, order_id, event_id, value)
    sent_totals: list = field(default_factory=list)  # (user_id, order_id, value)
    sent_refunds: list = field(default_factory=list)  # (user_id, order_id, amount or None)
    claims: dict = field(default_factory=dict)  # anonymous id -> user id
    merges: dict = field(default_factory=dict)  # user id -> user id
    erased_ids: set = field(default_factory=set)

    def resolve_id(self, user_id):
        if not any(user_id in file.user_ids for file in self.imports.values()):
            user_id = self.claims.get(user_id, user_id)
        while user_id in self.merges:
            user_id = self.merges[user_id]
        return user_id

    def erase_user(self, user_id, all_ids):
        canonical_id = self.resolve_id(user_id)
        self.erased_ids |= {other for other in all_ids if self.resolve_id(other) == canonical_id}
        self.claims = {
            alias: owner for alias, owner in self.claims.items() if owner not in self.erased_ids
        }

    def compute_total(self, user_id, order_ids):
        """Return the user's net revenue, or None if they have no event."""
        totals = [self._compute_order_total(self.resolve_id(user_id), order) for order in order_ids]
        totals = [total for total in totals if total is not None]
        return sum(totals) if totals and user_id not in self.erased_ids else None

    def _compute_order_total(self, user_id, order_id):
        def select_rows(rows):
            return [
                row[2:]
                for row in rows
                if row[0] not in self.erased_ids
                and (self.resolve_id(row[0]), row[1]) == (user_id, order_id)
            ]

        item_values, returns = {}, Counter()
        for file in dict.fromkeys(self.imports.values()):  # a repeat ranks as its first import
            file_values = Counter()
            for item_id, value in select_rows(file.lines):
                file_values[item_id] += value
            item_values |= file_values
            returns |= Counter(select_rows(file.returns))
        values = (
            list(item_values.values())
            or list(dict(select_rows(self.sent_lines)).values())
            or [value for (value,) in select_rows(self.sent_totals)[-1:]]
        )
        imported_amounts = Counter(amount for _, amount in returns.elements())
        amounts = imported_amounts | Counter(amount for (amount,) in select_rows(self.sent_refunds))
        refunded = sum(filter(None, amounts.elements()))
        if not values:
            return -refunded if amounts else None
        return 0 if None in amounts else max(sum(values) - refunded, 0)
