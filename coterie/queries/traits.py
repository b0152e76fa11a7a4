"""Trait names and their most frequent values, for building audience filters."""

from pydantic import BaseModel

from coterie.context import AppContext
from coterie.db import aliases, facts

MAX_LISTED_VALUES = 100  # The values fill a drop-down menu.


class TraitValue(BaseModel):
    """A value of a trait, and the number of users who have it."""

    value: str
    users: int


class TraitValues(BaseModel):
    values: list[TraitValue]


def list_trait_values(context: AppContext, name: str) -> TraitValues:
    """Return the trait's values, most frequent first. Raise InvalidInputError if it is unknown."""
    with context.database.begin_read() as tx:
        facts.require_traits(tx, [name])
        traits = facts.read_traits(tx, aliases.list_aliases(tx), names=[name])
    counts = traits.group_by("value").len("users").sort("users", "value", descending=[True, False])
    return TraitValues(values=counts.head(MAX_LISTED_VALUES).to_dicts())


def list_trait_names(context: AppContext) -> list[str]:
    with context.database.begin_read() as tx:
        return facts.list_trait_names(tx)
