"""Declares every job kind: its handler, concurrency group, deduplication and retention."""

from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Literal


@dataclass(frozen=True)
class JobSpec:
    # "module:function", resolved when the job runs, so that no handler's imports slow start-up.
    handler: str
    # One job at a time runs in a group. Jobs without a group run in parallel, one on each worker.
    concurrency_group: str | None
    # True: the handler runs in a subprocess, with `settings`, `lease_token` and the job's
    # parameters as arguments. False: it runs in the worker, with the `JobAttempt`.
    is_isolated: bool = True
    # True: enqueuing returns the queued job of this kind, if there is one.
    is_deduplicated: bool = True
    # True: the job lists omit it by default, and it is deleted a day after it finishes.
    is_routine: bool = True

    @property
    def retention(self) -> timedelta:
        return timedelta(days=1 if self.is_routine else 90)


JOB_SPECS = {
    "rebuild": JobSpec(
        "coterie.jobs.rebuild:run_rebuild", "release", is_isolated=False, is_routine=False
    ),
    # In the rebuild's group, so that no release is written while erased users are removed.
    "cleanup": JobSpec("coterie.jobs.cleanup:run_cleanup", "release"),
    "refresh": JobSpec("coterie.jobs.refresh:run_refresh", "refresh"),
    "import": JobSpec(
        "coterie.jobs.upload_import:run_upload_import",
        "import",
        is_isolated=False,
        is_deduplicated=False,
        is_routine=False,
    ),
    "map": JobSpec("coterie.jobs.map_layout:run_map_layout", "analysis"),
    "drift": JobSpec("coterie.jobs.drift:run_drift_check", "analysis"),
    "encode": JobSpec(
        "coterie.jobs.fanout:encode_shard", None, is_isolated=False, is_deduplicated=False
    ),
}
CONCURRENCY_GROUPS = {spec.concurrency_group for spec in JOB_SPECS.values()}
PARALLEL_JOB_KINDS = {kind for kind, spec in JOB_SPECS.items() if spec.concurrency_group is None}
NON_ROUTINE_JOB_KINDS = [kind for kind, spec in JOB_SPECS.items() if not spec.is_routine]

if TYPE_CHECKING:  # mypy cannot evaluate a computed Literal
    JobKind = str
else:
    JobKind = Literal[*JOB_SPECS]
