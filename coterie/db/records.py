"""Database rows as typed records. This is the only part of `coterie.db` that `app` imports."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from coterie.communities.schemas import Lineage
from coterie.job_specs import JobKind


@dataclass(frozen=True)
class ApiKey:
    digest: str
    role: str
    expires_at: datetime | None


class Audience(BaseModel):
    id: int
    name: str
    definition: dict[str, Any] = Field(
        description="The requested definition, with each list of user ids replaced by its length."
    )
    release: int
    frozen_at: datetime
    size: int = Field(description="The number of members, including the holdout.")
    held_out: int


@dataclass(frozen=True)
class CommunityLabel:
    name: str | None = None
    note: str | None = None


class CommunityChange(Lineage):
    """A community's change in one release."""

    release: int
    at: datetime


class ImportRecord(BaseModel):
    """One import of a file."""

    id: int
    name: str
    kind: str
    status: Literal["unfinished", "finished", "undoing", "undone"]
    started_at: datetime
    accepted: int
    updated: int = Field(description="Stored order lines that it corrected or replaced.")
    duplicates: int
    guests: int = Field(description="Order lines without a user, which are not stored.")
    rejected: int
    repeat_of: int | None = Field(description="The first import of the same file, if any.")

    @property
    def source_id(self) -> int:
        """The id that its stored rows name."""
        return self.repeat_of or self.id


JobStatus = Literal["queued", "running", "succeeded", "failed", "rejected", "cancelled"]


class Job(BaseModel):
    id: int
    kind: JobKind
    status: JobStatus
    reason: str = Field(description="Why the job was queued.")
    parameters: dict[str, Any]
    stage: str | None
    progress: float = Field(description="The completed fraction, from 0 to 1.")
    error: str | None
    result: dict[str, Any] | None
    attempts: int
    token: str | None = Field(None, exclude=True)  # the lease token
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")


class RejectionCount(BaseModel):
    hour: datetime
    origin: str
    code: str
    count: int
    example: str


class ReleaseRecord(BaseModel):
    id: int
    revision: int = Field(description="Incremented when erased users are removed from the files.")
    created_at: datetime
    cut_off: datetime = Field(description="The timestamp of the newest event in the snapshot.")
    half_life_seconds: float = Field(exclude=True)
    user_count: int
    community_count: int
    scores: dict[str, float] = Field(
        description="Held-out foresight of the model and its baselines."
    )
    folder: str | None = Field(
        description="The storage directory; null once its files are deleted."
    )
    checksum: str = Field(exclude=True)
    epoch: int = Field(exclude=True)
    inputs: str = Field(exclude=True)
