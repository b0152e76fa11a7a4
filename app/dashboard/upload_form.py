"""The upload form's labels, and error messages reworded to name the form's fields.

The file readers' messages name command-line flags, and pydantic's name paths in `ReadOptions`.
"""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from app.dashboard.filters import format_label
from coterie.readers import ReadOptions
from coterie.readers.fields import FIELD_RULES

OPTION_LABELS = {
    "kind": "It holds",
    "date_order": "Date order",
    "decimal": "Decimal mark",
    "timezone": "Time zone",
    "event_type": "Default event type",
    "sheet": "Sheet",
    "encoding": "Encoding",
    "columns": "Column names",
}
CHOICE_LABELS = {
    "kind": {"events": "Orders or events", "items": "A catalogue", "users": "Customer details"},
    "date_order": {"dmy": "Day first", "mdy": "Month first", "ymd": "Year first"},
    "decimal": {".": "1,234.56", ",": "1.234,56"},
}

_FIELD_NAMES = "|".join(sorted({field for rules in FIELD_RULES.values() for field in rules}))
_FLAG_NAMES = "|".join(name.replace("_", "-") for name in OPTION_LABELS)
_CHOICE = r"(?:dmy|mdy|ymd|'[.,]')"
_TERM_PATTERN = re.compile(
    rf"""
      (?<!\w)(?: '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" )  # a quotation from the file, which is kept
    | --map\ (?P<quote>")?(?P<mapped_field>\w+)=(?P<column>(?(quote).*?|\w*))
      (?(quote)"(?=[\ ,.]|$))
    | --(?P<kind>items|users)\b
    | --(?P<text_flag>encoding|event-type)\ (?P<text>[\w-]+)(?=\ or\ |,|\.?$)
    | --(?P<flag>{_FLAG_NAMES})\b
      (?:\ (?P<choices>{_CHOICE}(?:(?:,|\ or)\ (?:--(?P=flag)\ )?{_CHOICE})*))?
    | (?: (?<=\bfor\ ) | (?<=\bas\ ) ) (?P<object_field>{_FIELD_NAMES})\b
    | (?: ^ | (?<=:\ ) ) (?P<subject_field>{_FIELD_NAMES})(?=\ (?:is|was)\b)
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class FormMessage:
    """A message, with the `options` and the mapping `fields` that it asks the user to set."""

    text: str
    options: frozenset[str] = frozenset()
    fields: frozenset[str] = frozenset()


def reword_message(message: str) -> FormMessage:
    """Return a reader's `message` with the form's labels in place of flags and field names."""
    options: set[str] = set()
    fields: set[str] = set()

    def replace_term(match: re.Match[str]) -> str:
        if field := match["mapped_field"]:
            fields.add(field)
            values = [] if match["column"] == "COLUMN" else [match["column"] or "None"]
            return _describe_control(format_label(field), values)
        if match["kind"]:
            return _describe_control(OPTION_LABELS["kind"], [CHOICE_LABELS["kind"][match["kind"]]])
        if match["text_flag"]:
            options.add(option := match["text_flag"].replace("-", "_"))
            return _describe_control(OPTION_LABELS[option], [match["text"]])
        if match["flag"]:
            options.add(option := match["flag"].replace("-", "_"))
            choices = re.findall(_CHOICE, match["choices"] or "")
            values = [CHOICE_LABELS[option][choice.strip("'")] for choice in choices]
            return _describe_control(OPTION_LABELS[option], values)
        field = match["object_field"] or match["subject_field"]
        return f"“{format_label(field)}”" if field else match[0]

    text = _TERM_PATTERN.sub(replace_term, message)
    if re.match(r"[^:']+\.\w+: ", text):  # A file name must not be capitalised as a first word.
        text = f"In {text}"
    return FormMessage(text, frozenset(options), frozenset(fields))


def parse_options(values: dict[str, Any]) -> tuple[ReadOptions, FormMessage | None]:
    """Return the valid options among the form's `values`, and a message about any invalid ones."""
    try:
        return ReadOptions.model_validate(values), None
    except ValidationError as error:
        causes = {str(detail["loc"][0]): detail["msg"] for detail in error.errors()}
    text = "; ".join(
        f"“{OPTION_LABELS.get(name, format_label(name))}” is invalid: {_reword_cause(cause)}"
        for name, cause in causes.items()
    )
    valid_values = {name: value for name, value in values.items() if name not in causes}
    return ReadOptions.model_validate(valid_values), FormMessage(text, frozenset(causes))


def _describe_control(label: str, values: list[str]) -> str:
    if not values:
        return f"the field “{label}”"
    return f"“{label}” set to " + " or ".join(f"“{value}”" for value in values)


def _reword_cause(cause: str) -> str:
    """Remove pydantic's prefix and its names of types from a validation message."""
    cause = cause.removeprefix("Value error, ").partition(" after validation")[0]
    return re.sub(r"^(String|List|Input) should", "it should", cause)
