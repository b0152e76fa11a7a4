"""Reads an archive of Segment messages through the translator of the tracking API."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import polars as pl

from coterie.common.clock import get_current_time
from coterie.common.limits import MAX_BATCH_EVENTS
from coterie.events.segment import TranslatedBatch, translate_messages


def iter_translated_batches(
    records: Iterator[tuple[int, object]], timezone: str
) -> Iterator[TranslatedBatch]:
    """Yield the translation of the (line number, message) `records`, rejecting by line number.

    A link's `user_id` is null for an anonymous id that is its message's only id.
    """
    while numbered := list(islice(records, MAX_BATCH_EVENTS)):
        messages = [_pin_timestamp(message) for _, message in numbered]
        translated = translate_messages(messages, {}, get_current_time(), None, timezone)
        batch, line_numbers = translated.batch, pl.Series([line for line, _ in numbered])
        rejected = batch.rejected.with_columns(
            position=line_numbers.gather(batch.rejected["position"])
        )
        anonymous_ids = (
            pl.concat(
                rows.select(anonymous_id="user_id") for rows in (batch.rows, translated.traits)
            )
            .filter(~pl.col("anonymous_id").is_in(translated.identified_user_ids))
            .with_columns(user_id=pl.lit(None, pl.String))
        )
        yield replace(
            translated,
            batch=replace(batch, rejected=rejected),
            links=pl.concat([translated.links, anonymous_ids]),
        )


def _pin_timestamp(message: object) -> object:
    """Mark `message` as replayed, so that its time never depends on when it is imported."""
    if not isinstance(message, dict):
        return message
    times = map(message.get, ("timestamp", "originalTimestamp", "receivedAt"))
    return message | {"timestamp": next(filter(None, times), "missing"), "receivedAt": None}
