"""The Prometheus metrics, and the alert rules that use them."""

import json
import re
import subprocess
from pathlib import Path

import httpx
import pytest

from tests.helpers import (
    SIMILAR_PATH,
    USER_ID,
    build_event,
    find_child_pids,
    is_running,
    request_rebuild,
    scrape_metrics,
    send_events,
)
from tests.installation import build_auth_headers
from tests.servers import require_binary, wait_until

ALERT_RULES_PATH = Path(__file__).parents[2] / "deploy/alerts.yml"
SIMILAR_REQUEST_COUNT = ("request_seconds_count", "GET", "/v1/users/{user_id}/similar", "200")


def test_traffic_is_counted_by_route_template_and_outcome(api_client):
    for path in (SIMILAR_PATH, "/v1/users/u000002/similar", "/no/such/u000003"):
        api_client.get(path)
    events = (build_event(), build_event(timestamp="never"))
    send_events(api_client, *events)
    (rejection,) = send_events(api_client, *events).json()["rejected"]
    samples = scrape_metrics(api_client)
    assert samples[SIMILAR_REQUEST_COUNT] == 2
    assert samples["events_total", "accepted"] == 1
    assert samples["events_total", "duplicate"] == 1
    assert samples["events_total", "rejected"] == 2
    assert samples["rejections_total", rejection["code"]] == 2
    assert "u00000" not in api_client.get("/metrics").text


def test_gauges_describe_the_release_and_the_jobs(api_client):
    request_rebuild(api_client)
    samples = scrape_metrics(api_client)
    release = api_client.get("/v1/status").json()["release"]
    assert samples["release_id",] == 1
    assert samples["release_users",] == 240
    assert samples["index_recall",] == 1
    assert samples["foresight", "model"] == pytest.approx(release["scores"]["model"])
    assert samples["jobs", "rebuild", "queued"] == samples["database_up",] == 1
    assert samples["job_last_duration_seconds", "rebuild", "succeeded"] > 0
    assert samples["job_wait_seconds",] > 0


@pytest.mark.parametrize(("open_metrics", "expected_status"), [(False, 401), (True, 200)])
def test_metrics_require_the_read_key_unless_open_metrics_is_set(
    create_installation, create_client, open_metrics, expected_status
):
    api_client = create_client(create_installation(open_metrics=open_metrics))
    assert api_client.get("/metrics", headers={"Authorization": ""}).status_code == expected_status
    assert api_client.get("/metrics", headers=build_auth_headers("read")).status_code == 200


def test_every_metric_in_the_alert_rules_exists(api_client):
    used_names = {
        re.sub("_(bucket|count)$", "", name)
        for name in re.findall(r"coterie_\w+", ALERT_RULES_PATH.read_text())
    }
    declared_names = set(re.findall(r"# TYPE (\w+)", api_client.get("/metrics").text))
    assert used_names
    assert used_names <= declared_names


@pytest.mark.slow
def test_prometheus_accepts_the_metrics_and_alerts_only_on_a_failure(api_client, tmp_path):
    promtool = require_binary("promtool", "apt-get install prometheus")
    exposition = api_client.get("/metrics").text
    subprocess.run([promtool, "check", "metrics"], input=exposition, text=True, check=True)
    healthy_samples = dict(
        line.rsplit(" ", 1) for line in exposition.splitlines() if not line.startswith("#")
    )
    healthy_samples |= {"coterie_disk_free_bytes": 1e10, 'coterie_foresight{model="model"}': 10}

    def build_case(overrides, *expected_alerts):
        series = [
            {"series": name, "values": f"{value}x30"}
            for name, value in (healthy_samples | overrides).items()
        ]
        expectation = {
            "expr": "count by (alertname) (ALERTS)",
            "eval_time": "30m",
            "exp_samples": [
                {"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in expected_alerts
            ],
        }
        return {"interval": "1m", "input_series": series, "promql_expr_test": [expectation]}

    last_failure = 'coterie_job_last_end_timestamp_seconds{kind="rebuild",status="failed"}'
    cases = [
        build_case({}),
        build_case({"coterie_database_up": 0}, "CoterieDatabaseAway"),
        build_case({last_failure: 10**10}, "CoterieJobFailed"),
        build_case({last_failure: 1}),
        build_case({'coterie_foresight{model="svd"}': 20}, "CoterieModelWeak"),
        build_case({"coterie_release_age_seconds": 10**6}, "CoterieReleaseOld"),
    ]
    cases_path = tmp_path / "cases.yml"
    cases_path.write_text(json.dumps({"rule_files": [str(ALERT_RULES_PATH)], "tests": cases}))
    subprocess.run([promtool, "test", "rules", cases_path], check=True)


def test_api_processes_share_counters_and_exit_with_their_parent(built_installation):
    api_client = built_installation.start_server("--workers", 2)
    first_pid, second_pid = wait_until(lambda: find_child_pids(api_client.process, "spawn_main"))
    id_prefixes = []  # One for each response. Each process has its own request id prefix.

    def has_reached_both_processes():
        url = api_client.base_url.join(SIMILAR_PATH)
        response = httpx.get(url, headers=api_client.headers, trust_env=False).raise_for_status()
        id_prefixes.append(response.headers["X-Request-ID"].partition("-")[0])
        return len(set(id_prefixes)) == 2

    wait_until(has_reached_both_processes)
    wait_until(lambda: scrape_metrics(api_client)[SIMILAR_REQUEST_COUNT] == len(id_prefixes))
    assert USER_ID not in api_client.process.log.read_text()
    api_client.process.kill()
    wait_until(lambda: not is_running(first_pid) and not is_running(second_pid))
