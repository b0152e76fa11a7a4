import pytest

from tests.ingestion.shop_client import ShopClient


@pytest.fixture
def store(empty_installation, create_client):
    """A client of an empty installation, on each database in turn."""
    return ShopClient(empty_installation, create_client(empty_installation))
