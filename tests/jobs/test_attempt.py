"""After a rejected, failed or cancelled rebuild, the previous release stays active."""

from coterie.evaluation.report import TrainingReport
from coterie.releases.manifest import ENCODER_DIRECTORY
from tests.helpers import SIMILAR_PATH, publish_release_copy
from workers.foreground import run_foreground_job


def run_rebuild(installation, client, on_poll=lambda job: None):
    """Return the finished job as the API reports it."""
    job = run_foreground_job(installation.context, "rebuild", {}, on_poll)
    return client.get(f"/v1/admin/jobs/{job.id}").json()


def assert_nothing_published(installation, client, expected_release_id):
    assert client.get("/v1/releases").json()["serving"] == expected_release_id
    assert client.get(SIMILAR_PATH).json()["release"] == expected_release_id
    assert len(installation.context.storage.list_directories("releases")) == expected_release_id
    assert not list(installation.home.glob("scratch/*"))


def test_a_model_far_below_the_active_one_is_rejected(built_installation, create_client):
    def triple_foresight(release_directory):
        report = TrainingReport.load(release_directory / ENCODER_DIRECTORY)
        report.held_out.model.foresight *= 3
        report.save(release_directory / ENCODER_DIRECTORY)

    publish_release_copy(built_installation, triple_foresight)
    client = create_client(built_installation)
    job = run_rebuild(built_installation, client)
    assert job["status"] == "rejected"
    assert "gate_share = 0" in job["error"]
    assert_nothing_published(built_installation, client, expected_release_id=2)


def test_a_rebuild_that_exceeds_job_hours_fails(built_installation, create_client):
    built_installation.settings["job_hours"] = 0.1 / 3600
    client = create_client(built_installation)
    job = run_rebuild(built_installation, client)
    assert job["status"] == "failed"
    assert "job_hours" in job["error"]
    assert_nothing_published(built_installation, client, expected_release_id=1)


def test_a_running_rebuild_can_be_cancelled(built_installation, api_client):
    def cancel_running_job(job):
        if job.status == "running" and job.stage:
            api_client.post(f"/v1/admin/jobs/{job.id}/cancel").raise_for_status()

    job = run_rebuild(built_installation, api_client, cancel_running_job)
    assert (job["status"], job["error"]) == ("cancelled", None)
    assert_nothing_published(built_installation, api_client, expected_release_id=1)
