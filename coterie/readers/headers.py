"""Column names, and detection of the header row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from coterie.readers.fields import FIELD_RULES, REQUIRED_FIELDS, match_name
from coterie.readers.options import FileKind, ReadOptions
from coterie.readers.vocabulary import normalize_column_name, parse_column_name

__all__ = [
    "HEADER_SEARCH_ROWS",
    "REQUIRED_FIELDS",
    "deduplicate_names",
    "find_header",
    "get_column_synonyms",
    "sanitize_column_name",
    "score_header_row",
]

HEADER_SEARCH_ROWS = 50  # far more than the titles and export details above a header need


@dataclass(frozen=True, order=True)
class HeaderScore:
    """The evidence that a row is the header. The most likely row compares highest."""

    is_complete: bool  # the row has a column for every required field
    match_count: int  # fields that have a column in the row
    name_count: int  # distinct non-blank names in the row


def get_column_synonyms(kind: FileKind) -> dict[str, list[str]]:
    """Return typical column names of each field of `kind`, in order of preference."""
    return {
        field: ["".join(concepts) for concepts, _ in rule.expanded_phrases if concepts]
        for field, rule in FIELD_RULES[kind].items()
    }


def sanitize_column_name(name: str) -> str:
    """Return `name` as printable, single-spaced text that Polars does not parse as a pattern."""
    printable = "".join(filter(str.isprintable, " ".join(name.split())))
    return printable.lstrip("^* ")


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Return sanitised, unique `names`. A blank or repeated name gets its 1-based column number."""
    unique_names: dict[str, None] = {}
    for column_number, name in enumerate(names, 1):
        name = sanitize_column_name(name) or f"column {column_number}"
        while name in unique_names:
            name = f"{name} {column_number}"
        unique_names[name] = None
    return list(unique_names)


def score_header_row(row: Sequence[str], options: ReadOptions) -> HeaderScore:
    """Return the score of `row` against the field rules and the columns in `options.mapping`."""
    names = {normalize_column_name(cell) for cell in row} - {""}
    # Partial matches do not count, because a cell of data such as "user 5" would be one.
    known_names = [cell for cell in row if not parse_column_name(cell).unknown_count]
    matched = {
        field
        for field, rule in FIELD_RULES[options.kind].items()
        if any(match_name(name, rule) for name in known_names)
    }
    matched |= {
        field for field, column in options.mapping.items() if normalize_column_name(column) in names
    }
    return HeaderScore(matched.issuperset(REQUIRED_FIELDS[options.kind]), len(matched), len(names))


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> tuple[HeaderScore, int]:
    """Return the score and the index of the header in `rows`. The index is -1 if there is none.

    With `options.columns`, the score counts the rows that have that many cells, and the first row
    is the header only if it repeats those names.
    """
    if options.columns:
        width = len(options.columns)
        match_count = sum(len(row) >= width and not any(row[width:]) for row in rows)
        expected_names = list(map(normalize_column_name, options.columns))
        has_header = rows and list(map(normalize_column_name, rows[0])) == expected_names
        return HeaderScore(match_count > 0, match_count, 0), 0 if has_header else -1
    scored = [(score_header_row(row, options), index) for index, row in enumerate(rows)]
    complete = [(score, index) for score, index in scored if score.is_complete]
    if complete and complete[0][0].name_count > 1:
        # Prefer the first complete row, because a data row can also match the rules: for
        # example, a user whose role is "customer".
        max_name_count = max(score.name_count for score, _ in complete)
        return next(pair for pair in complete if 2 * pair[0].name_count >= max_name_count)
    return max(scored, key=lambda pair: pair[0], default=(HeaderScore(False, 0, 0), -1))
