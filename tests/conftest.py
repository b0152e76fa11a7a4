"""Fixtures that all test packages share, and the order in which test files run."""

import shutil
from contextlib import ExitStack, closing

import polars as pl
import pytest
from fastapi.testclient import TestClient
from filelock import FileLock

from app.main import create_app
from coterie.ingestion.importing import import_file
from coterie.readers import ReadOptions
from tests.installation import Installation, build_auth_headers
from tests.servers import PostgresServer, RedisServer
from tests.synthetic_data import generate_shop
from workers.foreground import run_foreground_job

# `make test` assigns whole files to processes, in collection order. These start first, longest
# first, so that no process is still in a long file when the others have finished.
LONGEST_TEST_FILES = (
    "tests/test_docs.py",
    "tests/app/dashboard/test_pages.py",
    "tests/ingestion/test_erasure.py",
    "tests/test_discovery.py",
    "tests/app/test_commands.py",
    "tests/app/test_installs.py",
    "tests/app/test_authorization.py",
    "tests/app/test_communities.py",
    "tests/training/test_fit.py",
    "tests/workers/test_celery.py",
    "tests/jobs/test_attempt.py",
)


def pytest_collection_modifyitems(items):
    ranks = {path: rank for rank, path in enumerate(LONGEST_TEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.nodeid.partition("::")[0], len(ranks)))


@pytest.fixture(scope="session")
def postgres():
    with closing(PostgresServer()) as server:
        yield server


@pytest.fixture
def redis():
    with closing(RedisServer()) as server:
        yield server


@pytest.fixture
def create_installation(tmp_path_factory):
    """A factory of empty installations, whose processes are stopped after the test."""
    with ExitStack() as stack:

        def create_empty_installation(**settings):
            installation = Installation(tmp_path_factory.mktemp("installation"), **settings)
            return stack.enter_context(closing(installation))

        yield create_empty_installation


@pytest.fixture(params=["sqlite", "postgres"])
def empty_installation(request, create_installation):
    """An empty installation, once on SQLite and once on Postgres."""
    if request.param == "sqlite":
        return create_installation()
    return create_installation(database_url=request.getfixturevalue("postgres").create_database())


@pytest.fixture(scope="session")
def shop():
    """Four groups of 60 users: baby (u000000 to u000059), coffee, garden and fishing."""
    return generate_shop()


@pytest.fixture(scope="session")
def built_home(tmp_path_factory, worker_id, shop):
    """The home directory that `built_installation` copies. Tests must not write to it.

    Under pytest-xdist, the first process that needs it builds it for all the others.
    """
    base_directory = tmp_path_factory.getbasetemp()
    run_directory = base_directory if worker_id == "master" else base_directory.parent
    home = run_directory / "built-home"
    with FileLock(run_directory / "built-home.lock"):
        if not home.exists():
            with closing(Installation(tmp_path_factory.mktemp("build"))) as installation:
                _import_shop(installation, shop)
                _run_successful_job(installation, "rebuild")
            installation.home.rename(home)  # last, so that a failed build is never reused
    return home


@pytest.fixture
def built_installation(create_installation, built_home):
    """An installation with the shop's events, catalogue and traits, and one release."""
    installation = create_installation()
    shutil.copytree(built_home, installation.home)
    return installation


@pytest.fixture
def create_client():
    """A factory of admin clients for an installation's API, in process and with no job runner."""
    with ExitStack() as stack:

        def create_admin_client(installation):
            app = create_app(installation.context, lambda: None)
            return stack.enter_context(TestClient(app, headers=build_auth_headers("admin")))

        yield create_admin_client


@pytest.fixture
def api_client(built_installation, create_client):
    return create_client(built_installation)


@pytest.fixture
def run_job():
    """A function that runs a job, asserts that it succeeded, and returns its result."""
    return _run_successful_job


def _run_successful_job(installation, kind, **parameters):
    job = run_foreground_job(installation.context, kind, parameters, lambda job: None)
    assert job.status == "succeeded", job.error
    return job.result


def _import_shop(installation, shop):
    traits = shop.groups.select(
        "user_id", email=pl.col("user_id") + "@example.com", tier=pl.format("t{}", "group")
    )
    for kind, rows in (("events", shop.events), ("items", shop.items), ("users", traits)):
        path = installation.directory / f"{kind}.parquet"
        rows.write_parquet(path)
        import_file(installation.context, path, ReadOptions(kind=kind))
