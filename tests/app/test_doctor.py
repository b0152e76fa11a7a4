import re
import subprocess
from datetime import timedelta

import psycopg
import pytest
from sqlalchemy import update

from coterie.common.clock import get_current_time
from coterie.db import jobs, tables
from coterie.releases.manifest import EMBEDDINGS_FILE
from tests.helpers import corrupt_file
from tests.installation import CLI_PATH


def run_failing_doctor(installation):
    """Run `coterie doctor`, assert exit status 1, and return the failure messages by check name.

    `Installation.run_command` returns stderr on failure, but the results are on stdout.
    """
    process = subprocess.run(
        [CLI_PATH, "doctor"],
        cwd=installation.directory,
        env=installation.environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1, process.stdout + process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return dict(re.findall(r"^FAIL +(\w+) +(.*)$", process.stdout, re.MULTILINE))


def test_healthy_installation_passes_every_check(built_installation, redis):
    built_installation.settings["broker_url"] = redis.url
    lines = built_installation.run_command("doctor").splitlines()
    assert [line.split()[0] for line in lines] == ["ok"] * 7


@pytest.mark.parametrize(
    ("name", "value", "expected_text"),
    [("timezone", "Mars", "time zone"), ("database_url", "invalid", "not a URL")],
)
def test_invalid_setting_fails_the_settings_check(create_installation, name, value, expected_text):
    failures = run_failing_doctor(create_installation(**{name: value}))
    assert list(failures) == ["settings"]
    assert f"setting {name}:" in failures["settings"]
    assert expected_text in failures["settings"]


def test_each_failure_is_reported_by_its_check(built_installation, redis):
    with built_installation.context.database.begin_write() as tx:
        jobs.enqueue_job(tx, "rebuild", "a test")
        tx.execute(update(tables.jobs).values(created_at=get_current_time() - timedelta(hours=1)))
    corrupt_file(next(built_installation.home.glob(f"releases/*/{EMBEDDINGS_FILE}")))
    probe_directory = built_installation.home / "doctor"
    probe_directory.touch()  # a regular file where the storage check needs a directory
    redis.stop()
    built_installation.settings |= {
        "broker_url": redis.url.replace("//", "//:broker-password@"),
        "read_key": "short",
    }
    failures = run_failing_doctor(built_installation)
    assert set(failures) == {"broker", "storage", "keys", "releases", "jobs"}
    assert "broker is unavailable" in failures["broker"]
    assert str(probe_directory) in failures["storage"]
    assert "read key is too short" in failures["keys"]
    assert EMBEDDINGS_FILE in failures["releases"]
    assert "coterie worker" in failures["jobs"]
    assert "broker-password" not in str(failures)


def test_database_without_synchronous_commit_fails_its_check_and_is_not_migrated(
    create_installation, postgres
):
    url = postgres.create_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET synchronous_commit = off")
        failures = run_failing_doctor(create_installation(database_url=url))
        assert connection.execute("SELECT to_regclass('events')").fetchone() == (None,)
    assert list(failures) == ["database"]
    assert "synchronous_commit is off" in failures["database"]
