import os
import signal
from pathlib import Path

import pytest

from coterie.common.errors import InsufficientDataError
from coterie.common.isolation import StageFailedError, run_isolated


def get_niceness():
    return os.nice(0)


def exhaust_memory():
    return bytearray(1 << 60)


def kill_process():
    signal.raise_signal(signal.SIGKILL)


def raise_key_error():
    return {}["a user's id"]


def raise_insufficient_data_error():
    raise InsufficientDataError("there are no events", "no_events")


@pytest.fixture
def run_stage(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    return lambda stage: run_isolated(f"tests.common.test_isolation:{stage.__name__}")


def test_a_stage_has_a_lower_priority_than_its_caller(run_stage):
    assert run_stage(get_niceness) == min(get_niceness() + 10, 19)


@pytest.mark.parametrize("stage", [exhaust_memory, kill_process])
def test_an_out_of_memory_failure_names_its_cause(run_stage, stage):
    with pytest.raises(StageFailedError, match="memory") as raised:
        run_stage(stage)
    assert raised.value.code == "stage_failed"


def test_a_coterie_error_keeps_its_class_message_and_code(run_stage):
    with pytest.raises(InsufficientDataError, match="there are no events") as raised:
        run_stage(raise_insufficient_data_error)
    assert raised.value.code == "no_events"


def test_an_unexpected_error_is_raised_with_its_message_and_logged_without_it(run_stage, caplog):
    with pytest.raises(StageFailedError, match="a user's id"):
        run_stage(raise_key_error)
    (record,) = caplog.records
    assert "in raise_key_error" in record.trace
    assert record.trace.endswith("KeyError")
