"""Archives a small installation of this version, which every later version must be able to open.

    python -m tests.stored_data.create_stored_fixture

Run it when a version is released. Never regenerate the archive of an earlier version.
"""

import json
import shutil
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from fastapi.testclient import TestClient

from app.main import create_app
from tests.helpers import SIMILAR_PATH, USER_ID, build_event, send_events
from tests.installation import Installation, build_auth_headers
from tests.synthetic_data import generate_shop

STORED_DIRECTORY = Path(__file__).with_name("stored")


def collect_responses(api_client):
    """Return the response values that must be equal across versions. Archives store these keys."""

    def fetch_json(path):
        return api_client.get(path).raise_for_status().json()

    return {
        "communities": [
            [community["id"], community["name"], community["size"]]
            for community in fetch_json("/v1/communities")["communities"]
        ],
        "similar": [user["user_id"] for user in fetch_json(f"{SIMILAR_PATH}?k=3")["users"]],
        "events": fetch_json(f"/v1/users/{USER_ID}")["event_count"],
        "newcomer": fetch_json("/v1/users/007/community")["community_id"],
        "audience": fetch_json("/v1/audiences/1")["size"],
        "erased": send_events(api_client, build_event("u000003")).json()["dropped"],
    }


def create_archive(installation):
    """Populate `installation`, archive its backup and expected responses, and return the path."""
    shop = generate_shop(sizes=(30, 30, 30), events_per_user=12)
    shop.events.write_parquet(installation.directory / "events.parquet")
    shop.items.write_parquet(installation.directory / "items.parquet")
    installation.run_command("import", "events.parquet")
    installation.run_command("import", "--items", "items.parquet")
    installation.run_command("build")
    app = create_app(installation.context, lambda: None)
    with TestClient(app, headers=build_auth_headers("admin")) as api_client:
        events = [build_event("007", item_id=f"i0000{index}") for index in range(4)]
        send_events(api_client, *events).raise_for_status()
        api_client.patch("/v1/communities/1", json={"name": "Named manually"}).raise_for_status()
        audience = {"name": "Spring", "source": {"community": 1}}
        api_client.post("/v1/audiences", json=audience).raise_for_status()
        api_client.delete("/v1/users/u000003").raise_for_status()
        installation.run_command("refresh")
        app.state.runtime.poller.synchronize_state()
        expected = collect_responses(api_client)
    backup_directory = installation.directory / "backup"
    installation.run_command("backup", backup_directory)
    (backup_directory / "answers.json").write_text(json.dumps(expected))
    STORED_DIRECTORY.mkdir(exist_ok=True)
    return shutil.make_archive(str(STORED_DIRECTORY / version("coterie")), "zip", backup_directory)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as temp_directory,
        closing(Installation(Path(temp_directory))) as installation,
    ):
        print(create_archive(installation))
