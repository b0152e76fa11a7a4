from itertools import permutations

import pytest

from tests.installation import build_auth_headers, serialize_events


@pytest.fixture
def api_client(empty_installation, create_client):
    return create_client(empty_installation)


def build_track(message_id, **identity):
    event = {"event": "Product Viewed", "properties": {"product_id": "a"}}
    return {"type": "track", "messageId": message_id, **event, **identity}


def build_identify(anonymous_id, user_id):
    return {"type": "identify", "anonymousId": anonymous_id, "userId": user_id}


def send_messages(api_client, *messages):
    """Send each Segment message in its own request, with the write key."""
    for message in messages:
        response = api_client.post(
            "/v1/batch", json={"batch": [message]}, headers=build_auth_headers("write")
        )
        assert response.json()["rejected"] == []


def fetch_identity(api_client, user_id):
    """Return the (canonical user id, event count) of `user_id`."""
    user = api_client.get(f"/v1/users/{user_id}").json()
    return user["user_id"], user["event_count"]


def test_anonymous_events_are_linked_to_the_user_in_any_message_order(api_client):
    for case_index, order in enumerate(permutations(range(3))):
        device_id, user_id = f"device-{case_index}", f"user-{case_index}"
        messages = [
            build_track("1", anonymousId=device_id),
            build_identify(device_id, user_id),
            build_track("2", userId=user_id),
        ]
        send_messages(api_client, *(messages[index] for index in order))
        assert fetch_identity(api_client, device_id) == (user_id, 2)
        assert fetch_identity(api_client, user_id) == (user_id, 2)


def test_shared_device_does_not_merge_two_users(api_client):
    send_messages(
        api_client,
        build_track("1", anonymousId="tablet"),
        build_identify("tablet", "first"),
        build_identify("tablet", "second"),
        build_track("2", anonymousId="tablet", userId="second"),
    )
    assert fetch_identity(api_client, "first") == ("first", 1)
    assert fetch_identity(api_client, "second") == ("second", 1)


def test_write_key_cannot_merge_users_even_before_their_first_event(api_client):
    send_messages(api_client, build_track("1", userId="early"), build_track("2", userId="target"))
    for user_id in ("early", "late"):
        send_messages(api_client, {"type": "alias", "previousId": user_id, "userId": "target"})
    send_messages(api_client, build_track("3", userId="late"))
    for user_id in ("early", "late", "target"):
        assert fetch_identity(api_client, user_id) == (user_id, 1)
    response = api_client.post(
        "/v1/admin/merges",
        json={"user_id": "early", "into": "target"},
        headers=build_auth_headers("write"),
    )
    assert response.status_code == 403


def test_admin_merge_transfers_aliases_and_persists_after_new_events(api_client):
    send_messages(
        api_client,
        build_track("1", anonymousId="phone"),
        build_identify("phone", "old"),
        build_track("2", userId="new"),
    )
    response = api_client.post("/v1/admin/merges", json={"user_id": "old", "into": "new"})
    assert response.json() == {"user_id": "new"}
    send_messages(
        api_client,
        build_track("3", userId="old"),
        build_track("4", anonymousId="laptop"),
        build_identify("laptop", "old"),
    )
    for user_id in ("phone", "laptop", "old", "new"):
        assert fetch_identity(api_client, user_id) == ("new", 4)


def test_imported_trait_takes_precedence_over_the_write_key(api_client, empty_installation):
    (empty_installation.directory / "users.csv").write_text("user_id,email\nu1,real@example.com\n")
    empty_installation.run_command("import", "--users", "users.csv")
    traits = {"email": "fake@example.com", "plan": "gold"}
    send_messages(
        api_client,
        build_track("1", userId="u1"),
        {"type": "identify", "userId": "u1", "traits": traits},
    )
    user = api_client.get("/v1/users/u1").json()
    assert user["traits"] == {"email": "real@example.com", "plan": "gold"}


def test_merged_users_are_one_neighbour_before_and_after_a_refresh(
    built_installation, create_client, run_job, shop
):
    api_client = create_client(built_installation)
    merged_events = serialize_events(
        shop.events.filter(shop.events["user_id"].is_in(["u000001", "u000200"]))
    )
    api_client.post("/v1/admin/merges", json={"user_id": "u000001", "into": "u000200"})
    neighbours = api_client.get("/v1/users/u000002/similar?k=1000").json()["users"]
    assert "u000001" not in {user["user_id"] for user in neighbours}

    run_job(built_installation, "refresh")
    api_client.app.state.runtime.poller.poll_state()

    assert (
        api_client.get("/v1/users/u000001/similar").json()
        == api_client.get("/v1/users/u000200/similar").json()
    )
    nearest = api_client.post("/v1/place", json={"events": merged_events}).json()["users"][0]
    assert nearest == {"user_id": "u000200", "score": pytest.approx(1, abs=1e-4)}
