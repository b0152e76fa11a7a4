"""Checks docker-compose.yml and .env.example without Docker."""

import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.helpers import SIMILAR_PATH, list_stored_jobs, request_rebuild
from tests.installation import wait_for_job
from tests.servers import wait_until

ROOT = Path(__file__).parents[1]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def test_only_the_api_publishes_a_port_and_no_secret_has_a_default():
    assert [name for name, service in SERVICES.items() if "ports" in service] == ["api"]
    lines = (ROOT / ".env.example").read_text().splitlines()
    secrets = dict(line.split("=") for line in lines if line[:1].isupper())
    assert set(secrets.values()) == {""}
    for name in secrets:  # every use has the form ${NAME:?message}, which requires a value
        assert str(SERVICES).count("${" + name) == str(SERVICES).count("${" + name + ":?") > 0


@pytest.mark.slow
def test_the_compose_commands_run_as_plain_processes(create_installation, postgres, redis, shop):
    installation = create_installation(
        database_url=postgres.create_database(), broker_url=redis.url
    )
    arguments = {name: service.get("command", [])[1:] for name, service in SERVICES.items()}
    installation.run_command(*arguments["migrate"])
    for name in ("worker", "beat"):
        installation.start_command(*arguments[name])
        installation.run_command(*SERVICES[name]["healthcheck"]["test"][2:])
    api_options = dict(zip(arguments["api"][1::2], arguments["api"][2::2], strict=True))
    assert api_options.keys() == {"--host", "--port", "--workers"}  # the test sets the address
    default_worker_count = api_options["--workers"].partition(":-")[2].removesuffix("}")
    client = installation.start_server("--workers", default_worker_count)
    health_check = SERVICES["api"]["healthcheck"]["test"][-1]
    health_check = health_check.replace(api_options["--port"], str(client.base_url.port))
    subprocess.run([sys.executable, "-c", health_check], check=True, env={})

    shop.events.write_parquet(installation.directory / "events.parquet")
    installation.run_command("import", "events.parquet")
    assert wait_for_job(client, request_rebuild(client))["status"] == "succeeded"
    wait_until(lambda: client.get(SIMILAR_PATH).status_code == 200)
    wait_until(lambda: "succeeded" in [job.status for job in list_stored_jobs(installation, "map")])
    client.process.terminate()
    assert client.process.wait(60) == 0
