from contextlib import closing

import pytest

from tests.helpers import copy_installation
from tests.servers import PostgresServer


@pytest.fixture
def dedicated_postgres():
    """A Postgres server for one test, which may stop it."""
    with closing(PostgresServer()) as server:
        yield server


@pytest.fixture
def production_installation(redis, postgres, create_installation, built_installation):
    """`built_installation` on Postgres and Redis, with a short lease and no process started."""
    installation = create_installation(
        database_url=postgres.create_database(), broker_url=redis.url, lease_seconds=6
    )
    return copy_installation(installation, built_installation)
