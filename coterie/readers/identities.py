"""The user of each row: placeholders, fallbacks for guests, and links between a person's ids."""

import polars as pl

from coterie.events.schemas import LINK_SCHEMA
from coterie.events.segment.identities import PLACEHOLDER_WORDS

_PLACEHOLDER_PATTERN = rf"(?i)^(?:{PLACEHOLDER_WORDS}|na|[0-]+)$"
# "NA" may be a user's initials, and "0" is decided for each file.
_TILL_PLACEHOLDERS = "walk[ _-]?in|(?:walk[ _-]?in|cash|guest|anonymous)[ _-](?:customer|user|sale)"
_USER_PLACEHOLDER_PATTERN = rf"(?i)^(?:{PLACEHOLDER_WORDS}|{_TILL_PLACEHOLDERS}|-+|0[0-]{{7,}})$"
_EMAIL_PATTERN = r"^[^@\s]+@[^@\s]+\.[^@\s]+$"


def is_placeholder(ids: pl.Series) -> pl.Series:
    """Return a mask of the text `ids` that are null or stand for a missing id, such as "NA"."""
    return ids.str.contains(_PLACEHOLDER_PATTERN).fill_null(True)


def remove_placeholders(ids: pl.Series) -> pl.Series:
    """Return the text `ids` with null for each placeholder."""
    return _remove_matches(ids, _PLACEHOLDER_PATTERN)


def resolve_user_ids(ids: pl.DataFrame, is_zero_guest: bool) -> pl.Series:
    """Return each row's `user_id`, else its `email`, else its `anonymous_id`, else null.

    `ids` has text columns, of which only `user_id` is required.
    """
    pattern = _USER_PLACEHOLDER_PATTERN + "|^0+$" * is_zero_guest
    user_ids = _remove_matches(ids["user_id"], pattern)
    if user_ids.has_nulls() and "email" in ids.columns:
        user_ids = user_ids.fill_null(ids["email"].str.extract(_EMAIL_PATTERN, 0))
    if user_ids.has_nulls() and "anonymous_id" in ids.columns:
        user_ids = user_ids.fill_null(remove_placeholders(ids["anonymous_id"]))
    return user_ids


def find_links(user_ids: pl.Series, anonymous_ids: pl.Series | None = None) -> pl.DataFrame:
    """Return the `LINK_SCHEMA` rows that the resolved `user_ids` and their `anonymous_ids` imply.

    An email links to its lower-case form. Its events keep their spelling, so that they remain
    duplicates of the same events from the API or an earlier import. The `user_id` is null for an
    anonymous id that is its row's only id.
    """
    frames = [LINK_SCHEMA.to_frame()]
    user_id, anonymous_id = pl.col("user_id"), pl.col("anonymous_id")
    is_email = user_id.str.contains(_EMAIL_PATTERN)
    canonical_id = pl.when(is_email).then(user_id.str.to_lowercase()).otherwise(user_id)
    if user_ids.str.contains("@", literal=True).any():
        emails = user_ids.unique(maintain_order=True).to_frame("user_id")
        emails = emails.select(anonymous_id=user_id, user_id=canonical_id)
        frames.append(emails.filter(anonymous_id != user_id))
    if anonymous_ids is not None:
        pairs = pl.DataFrame(
            {"anonymous_id": remove_placeholders(anonymous_ids), "user_id": user_ids}
        )
        pairs = pairs.drop_nulls().unique(maintain_order=True)
        frames.append(
            pairs.with_columns(user_id=pl.when(anonymous_id != user_id).then(canonical_id))
        )
    return pl.concat(frames)


def merge_links(links: pl.DataFrame, new_links: pl.DataFrame) -> pl.DataFrame:
    """Return one row for each anonymous id, with the first user that it was seen with."""
    if new_links.is_empty():
        return links
    groups = pl.concat([links, new_links]).group_by("anonymous_id", maintain_order=True)
    return groups.agg(pl.col("user_id").drop_nulls().first())


def _remove_matches(ids: pl.Series, pattern: str) -> pl.Series:
    is_match = ids.str.contains(pattern)
    return ids.set(is_match.fill_null(False), None) if is_match.any() else ids
