"""The options for reading a file, and the layout that the reader inferred from it."""

import io
from typing import Literal
from zoneinfo import available_timezones

from pydantic import BaseModel, ConfigDict, Field, field_validator

from coterie.common.limits import MAX_COLUMNS, MAX_ID_LENGTH

FileKind = Literal["events", "items", "users"]
FileFormat = Literal["text", "excel", "json", "jsonl", "parquet", "frame"]
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]


class ReadOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: FileKind = "events"
    mapping: dict[str, str] = Field(
        {}, description="The column of each field; an empty name leaves the field unmapped."
    )
    columns: list[str] | None = Field(
        None, max_length=MAX_COLUMNS, description="Column names for a file without a header."
    )
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    timezone: str = Field("UTC", description="The time zone of timestamps without an offset.")
    event_type: str | None = Field(
        None,
        min_length=1,
        max_length=MAX_ID_LENGTH,
        description="The event type of rows that have none.",
    )
    sheet: str | None = None
    encoding: str | None = None

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        if name != "UTC" and name not in available_timezones():
            raise ValueError("unknown time zone; use a name such as Europe/Paris")
        return name

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), name or "utf-8")
        except LookupError:
            raise ValueError("unknown encoding; use a name such as utf-8 or cp1252") from None
        return name


class FileLayout(BaseModel):
    model_config = ConfigDict(frozen=True)

    kind: FileKind
    format: FileFormat
    fields: dict[str, str] = Field(description="The column that each field is read from.")
    traits: list[str] = Field(description="The columns that become traits.")
    unused: list[str]
    notes: list[str]
    rows: int = Field(description="The number of data rows, including rejected ones.")
