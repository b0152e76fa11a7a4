from datetime import timedelta

import polars as pl

from coterie.features.snapshot import build_snapshot


def test_snapshot_does_not_depend_on_row_order(shop):
    shuffled = shop.events.sample(fraction=1, shuffle=True, seed=1)
    snapshot = build_snapshot(shuffled, shop.items.reverse())
    assert snapshot.events.equals(shop.build_snapshot().events)


def test_outlier_timestamps_do_not_move_the_period(shop):
    outliers = [
        shop.events.head(1).with_columns(pl.col("timestamp") + timedelta(days=days))
        for days in (-9000, 3000)
    ]
    snapshot = build_snapshot(pl.concat([shop.events, *outliers]))
    seconds = shop.events["timestamp"].dt.epoch("s")
    assert snapshot.period == (seconds.min(), seconds.max())


def test_item_category_comes_from_the_catalogue_or_else_is_the_most_frequent(shop):
    events = shop.events.head(5).with_columns(
        item_id=pl.Series(["listed", "unlisted", "unlisted", "unlisted", "unlisted"]),
        category=pl.Series(["sent", "rare", "usual", "usual", None]),
    )
    catalogue = pl.DataFrame({"item_id": "listed", "title": "Tea", "category": "official"})
    snapshot = build_snapshot(events, catalogue)
    names = snapshot.categories["category"]
    assert names[snapshot.items["category"]].to_list() == ["official", "usual"]
    assert sorted(names[snapshot.events["category"]]) == ["rare", "sent", "usual", "usual", "usual"]
