"""Generates shops whose users belong to known groups."""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import polars as pl

from coterie.events.schemas import EVENT_SCHEMA
from coterie.features.snapshot import build_snapshot

START_TIME = datetime(2026, 1, 1, tzinfo=UTC)
THEMES = (
    "baby",
    "coffee",
    "garden",
    "fishing",
    "baking",
    "yoga",
    "camping",
    "chess",
    "pottery",
    "cycling",
)
ITEM_NOUNS = ("kit", "box", "set", "pack", "bag")
ITEMS_PER_GROUP = 30
CATEGORIES_PER_GROUP = 3


@dataclass(frozen=True)
class SyntheticShop:
    events: pl.DataFrame  # EVENT_SCHEMA
    items: pl.DataFrame  # ITEM_SCHEMA
    groups: pl.DataFrame  # user_id, group; sorted by user_id

    def build_snapshot(self):
        return build_snapshot(self.events, self.items)


def get_theme_name(group):
    """Return the word that starts the group's item titles and categories."""
    cycle, index = divmod(group, len(THEMES))
    return f"{THEMES[index]}{cycle or ''}"


def generate_shop(sizes=(60, 60, 60, 60), events_per_user=24, loyalty=0.8, days=90, seed=0):
    """Return a shop with `sizes[g]` users in group g, which has its own items and active hours.

    With probability `loyalty` an event's item is from the user's group, else from a random group.
    """
    rng = np.random.default_rng(seed)
    items = _generate_items(len(sizes))
    user_groups = np.repeat(np.arange(len(sizes)), sizes)
    user_ids = pl.Series("user_id", [f"u{index:06}" for index in range(len(user_groups))])
    user_indices = np.repeat(np.arange(len(user_groups)), events_per_user)
    event_count = len(user_indices)
    event_groups = user_groups[user_indices]

    is_in_group = rng.random(event_count) < loyalty
    item_groups = np.where(is_in_group, event_groups, rng.integers(len(sizes), size=event_count))
    item_indices = item_groups * ITEMS_PER_GROUP + rng.integers(ITEMS_PER_GROUP, size=event_count)
    hours = (event_groups * 5 + rng.integers(4, size=event_count)) % 24
    day_indices = rng.integers(days, size=event_count)
    seconds = day_indices * 86400 + hours * 3600 + rng.integers(3600, size=event_count)
    is_purchase = rng.random(event_count) < 0.6
    events = pl.DataFrame(
        {
            "user_id": user_ids[user_indices],
            "event_type": np.where(is_purchase, "purchase", "view"),
            "timestamp": (int(START_TIME.timestamp()) + seconds) * 1_000_000,
            "item_id": items["item_id"][item_indices],
            "category": items["category"][item_indices],
            "value": pl.Series(np.where(is_purchase, 2.0 + item_indices % 7, np.nan)).fill_nan(
                None
            ),
        }
    )
    events = events.with_columns(quantity=None, currency=None, order_id=None, event_id=None)
    groups = pl.DataFrame({"user_id": user_ids, "group": user_groups})
    return SyntheticShop(events.cast(EVENT_SCHEMA), items, groups)


def _generate_items(group_count):
    rows = []
    for index in range(group_count * ITEMS_PER_GROUP):
        theme = get_theme_name(index // ITEMS_PER_GROUP)
        title = f"{theme} {ITEM_NOUNS[index % len(ITEM_NOUNS)]} {index}"
        category = f"{theme} {'ABC'[index % CATEGORIES_PER_GROUP]}"
        rows.append({"item_id": f"i{index:05}", "title": title, "category": category})
    return pl.DataFrame(rows)
