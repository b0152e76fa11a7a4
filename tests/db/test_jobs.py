from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from coterie.common.errors import ConflictError, UnavailableError
from coterie.db import jobs
from coterie.jobs.attempt import JobAttempt
from tests.helpers import get_stored_job, list_stored_jobs

LONG_LEASE = timedelta(hours=1)
EXPIRED_LEASE = timedelta(seconds=-1)


@pytest.fixture
def run_transaction(empty_installation):
    """Return a function that calls `function(tx, *arguments)` in a new write transaction."""
    database = empty_installation.context.database  # migrates it before any thread starts

    def call_in_transaction(function, *arguments):
        with database.begin_write() as tx:
            return function(tx, *arguments)

    return call_in_transaction


def test_concurrent_enqueues_and_claims_leave_one_rebuild_running_and_one_queued(
    empty_installation, run_transaction
):
    def enqueue_and_claim_job(_):
        run_transaction(jobs.enqueue_job, "rebuild", "a test")
        return run_transaction(jobs.claim_job, LONG_LEASE)

    with ThreadPoolExecutor(20) as pool:
        claims = list(pool.map(enqueue_and_claim_job, range(20)))
    run_transaction(jobs.enqueue_job, "rebuild", "a test")
    assert sum(job is not None for job in claims) == 1
    assert [job.status for job in list_stored_jobs(empty_installation)] == ["queued", "running"]


def test_running_rebuild_blocks_cleanup_but_not_refresh(run_transaction):
    for kind in ("rebuild", "cleanup", "refresh"):
        run_transaction(jobs.enqueue_job, kind, "a test")
    claims = [run_transaction(jobs.claim_job, LONG_LEASE) for _ in range(3)]
    assert [job and job.kind for job in claims] == ["rebuild", "refresh", None]


def test_attempt_that_lost_its_lease_cannot_update_the_job(empty_installation, run_transaction):
    run_transaction(jobs.enqueue_job, "rebuild", "a test")
    expired_job = run_transaction(jobs.claim_job, EXPIRED_LEASE)
    reclaimed_job = run_transaction(jobs.claim_job, LONG_LEASE)
    assert (reclaimed_job.id, reclaimed_job.attempts) == (expired_job.id, 2)
    for function, *arguments in (
        (jobs.renew_lease, expired_job, LONG_LEASE, "train", 0.5),
        (jobs.finish_job, expired_job, "succeeded"),
        (jobs.requeue_job, expired_job),
        (jobs.require_lease, expired_job.token),
    ):
        with pytest.raises(jobs.LeaseLostError):
            run_transaction(function, *arguments)
    assert get_stored_job(empty_installation, expired_job.id) == reclaimed_job


def test_job_fails_after_max_attempts_of_expired_leases(empty_installation, run_transaction):
    job = run_transaction(jobs.enqueue_job, "rebuild", "a test")
    assert all(run_transaction(jobs.claim_job, EXPIRED_LEASE) for _ in range(jobs.MAX_ATTEMPTS))
    assert run_transaction(jobs.claim_job, LONG_LEASE) is None
    assert get_stored_job(empty_installation, job.id).status == "failed"


def test_transient_error_is_retried_and_reported_after_max_attempts(
    empty_installation, run_transaction
):
    def raise_unavailable_error(attempt):
        raise UnavailableError("the bucket is unavailable")

    job = run_transaction(jobs.enqueue_job, "rebuild", "a test")
    for _ in range(jobs.MAX_ATTEMPTS):
        claimed_job = run_transaction(jobs.claim_job, LONG_LEASE)
        JobAttempt(empty_installation.context, claimed_job).run_handler(raise_unavailable_error)
        run_transaction(jobs.renew_lease, claimed_job, EXPIRED_LEASE, None, 0)
    run_transaction(jobs.reclaim_expired_leases)
    failed_job = get_stored_job(empty_installation, job.id)
    assert failed_job.error == "the bucket is unavailable, after 3 attempts"


def test_requeued_attempt_is_not_counted(run_transaction):
    run_transaction(jobs.enqueue_job, "rebuild", "a test")
    run_transaction(jobs.requeue_job, run_transaction(jobs.claim_job, LONG_LEASE))
    assert run_transaction(jobs.claim_job, LONG_LEASE).attempts == 1


def test_expired_rebuild_merges_its_parameters_into_the_queued_rebuild(
    empty_installation, run_transaction
):
    run_transaction(jobs.enqueue_job, "rebuild", "a test", {"communities": 5})
    expired_job = run_transaction(jobs.claim_job, EXPIRED_LEASE)
    queued_job = run_transaction(jobs.enqueue_job, "rebuild", "a test", {"seed": 1})
    claimed_job = run_transaction(jobs.claim_job, LONG_LEASE)
    assert claimed_job.id == queued_job.id
    assert claimed_job.parameters == {"communities": 5, "seed": 1}
    assert get_stored_job(empty_installation, expired_job.id).status == "cancelled"


def test_cancelled_job_cannot_finish_or_be_cancelled_again(run_transaction):
    job = run_transaction(jobs.enqueue_job, "rebuild", "a test")
    running_job = run_transaction(jobs.claim_job, LONG_LEASE)
    assert run_transaction(jobs.cancel_job, job.id).status == "cancelled"
    with pytest.raises(jobs.LeaseLostError):
        run_transaction(jobs.finish_job, running_job, "succeeded")
    with pytest.raises(ConflictError, match="already finished"):
        run_transaction(jobs.cancel_job, job.id)


def test_cancel_shard_jobs_cancels_only_active_encode_jobs(empty_installation, run_transaction):
    for kind in ("encode", "encode", "encode", "rebuild"):
        run_transaction(jobs.enqueue_job, kind, "a test")
    run_transaction(jobs.finish_job, run_transaction(jobs.claim_job, LONG_LEASE), "succeeded")
    run_transaction(jobs.claim_job, LONG_LEASE)
    run_transaction(jobs.cancel_shard_jobs)
    statuses = [job.status for job in list_stored_jobs(empty_installation)]
    assert statuses == ["queued", "cancelled", "cancelled", "succeeded"]
