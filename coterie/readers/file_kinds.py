"""Tells a file of events from a catalogue and from a customer file."""

from pathlib import Path

from coterie.common.errors import InvalidInputError
from coterie.readers.column_mapping import rank_candidates
from coterie.readers.fields import has_content
from coterie.readers.formats import open_raw_table
from coterie.readers.layouts import find_known_layout
from coterie.readers.options import FileKind, ReadOptions
from coterie.readers.raw_table import RawTable
from coterie.readers.vocabulary import get_concepts

_ACTION_CONCEPTS = {"order", "invoice", "transaction", "purchase", "event", "view", "paid"}
_MIN_DISTINCT_SHARE = 0.9  # of the ids in a file that has one row for each user


def detect_file_kind(path: Path, temp_directory: Path) -> FileKind:
    """Return the kind of the file at `path`: "events", unless it clearly is of another kind.

    An unreadable file is "events" too, so that reading it reports the cause.
    """
    temp_directory.mkdir(parents=True, exist_ok=True)
    try:
        return detect_table_kind(open_raw_table(path, ReadOptions(), temp_directory))
    except InvalidInputError:
        return "events"


def detect_table_kind(table: RawTable) -> FileKind:
    """Return the kind of `table`, from its column names and sampled values."""

    def find_column(field: str, kind: FileKind = "events") -> str:
        candidates = rank_candidates(table, kind, field)
        return next((each.column for each in candidates if not each.match.is_partial), "")

    event_type = find_column("event_type")
    has_event_types = event_type and (
        "event" in get_concepts(event_type) or has_content(table.sample[event_type], "event_type")
    )
    if find_known_layout(table) or has_event_types or find_column("order_id"):
        return "events"
    concepts = {concept for name in table.columns for concept in get_concepts(name)}
    is_personal = bool(concepts & {"personal", "history"})
    times = rank_candidates(table, "events", "timestamp")
    time_concepts = get_concepts(times[0].column) if times else frozenset()
    if time_concepts & _ACTION_CONCEPTS:
        return "events"
    if not rank_candidates(table, "events", "user_id"):
        is_described = find_column("title", "items") or find_column("category")
        is_product = find_column("item_id") or not is_personal
        if find_column("item_id", "items") and is_product and (is_described or not times):
            return "items" if is_described or find_column("item_id") else "events"
        return "users" if is_personal and find_column("user_id", "users") else "events"
    # A customer file may have each customer's "Total Spent".
    value = find_column("value")
    value_concepts = get_concepts(value)
    is_lifetime_value = "history" in concepts or (
        "spent" in value_concepts and (is_personal or "total" in value_concepts)
    )
    if any(map(find_column, ("item_id", "unit_price", "quantity"))):
        return "events"
    if not (user_column := find_column("user_id", "users")) or (value and not is_lifetime_value):
        return "events"
    user_ids = table.sample[find_column("user_id") or user_column].drop_nulls()
    if user_ids.n_unique() < _MIN_DISTINCT_SHARE * len(user_ids):
        return "events"
    is_signup_time = "created" in time_concepts and len(table.columns) > 2
    is_undated = not times and not any(has_content(cells, "timestamp") for cells in table.sample)
    is_signup_time &= not find_column("category")
    return "users" if is_undated or is_personal or is_signup_time else "events"


def check_is_events(table: RawTable, options: ReadOptions) -> None:
    """Raise InvalidInputError if `table` is no file of events, unless `options` say that it is."""
    mapped_fields = {field for field, column in options.mapping.items() if column}
    if options.event_type or options.columns or mapped_fields - {"user_id", "email"}:
        return
    kind = detect_table_kind(table)
    if kind == "users" or (kind == "items" and not mapped_fields):
        description = {
            "items": "a catalogue: it describes items, and has no column for user_id",
            "users": "a customer file: it has one row for each user, and no item, order or action",
        }[kind]
        raise InvalidInputError(
            f"The file looks like {description}. Import it with --{kind}, or, if it holds events, "
            "name their columns with --map user_id=COLUMN and --map timestamp=COLUMN.",
            "wrong_kind",
        )
