"""The conversion to ONNX, and its cache of traced graphs."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import onnx
import pytest
import torch

from coterie.inference.onnx_sessions import open_onnx_session
from coterie.settings.model import ModelSettings
from coterie.training import onnx_graph
from coterie.training.network import Network
from coterie.training.onnx_graph import convert_to_onnx

# The architecture that is the fastest to trace and still uses a weight.
SETTINGS = ModelSettings(encoder="none", distance="mahalanobis", width=4)


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "coterie"


@pytest.fixture
def export_spy(monkeypatch):
    spy = Mock(wraps=torch.onnx.export)
    monkeypatch.setattr(torch.onnx, "export", spy)
    return spy


def build_random_network(settings=SETTINGS):
    network = Network(settings).requires_grad_(False)
    network.metric.normal_()
    return network


def assert_conversion_matches_torch(network, output_directory):
    path = output_directory / "encoder.onnx"
    onnx.save(convert_to_onnx(network), path)
    session = open_onnx_session(path)
    assert [graph_input.name for graph_input in session.get_inputs()] == ["vectors", "features"]
    for user_count in (1, 5):
        vectors, features = (
            torch.randn(user_count, *graph_input.shape[1:]) for graph_input in session.get_inputs()
        )
        (embeddings,) = session.run(
            None, {"vectors": vectors.numpy(), "features": features.numpy()}
        )
        assert embeddings == pytest.approx(network(vectors, features).numpy(), abs=1e-5)


def test_an_architecture_is_traced_once_and_each_conversion_has_its_own_weights(
    export_spy, tmp_path
):
    assert_conversion_matches_torch(build_random_network(), tmp_path)
    other_network = build_random_network(SETTINGS.with_overrides(learning_rate=1))
    assert_conversion_matches_torch(other_network, tmp_path)
    assert export_spy.call_count == 1


def test_another_architecture_or_library_version_is_traced_again(export_spy, tmp_path, monkeypatch):
    convert_to_onnx(build_random_network())
    wider_network = build_random_network(SETTINGS.with_overrides(width=6))
    assert_conversion_matches_torch(wider_network, tmp_path)
    monkeypatch.setattr(onnx_graph, "version", lambda package: "999")
    convert_to_onnx(wider_network)
    assert export_spy.call_count == 3


def test_the_cache_contains_no_weights_and_no_source_paths(cache_directory):
    network = build_random_network()
    weight_bytes = network.metric.numpy().tobytes()
    assert weight_bytes in convert_to_onnx(network).SerializeToString()
    (path,) = cache_directory.iterdir()
    assert weight_bytes not in path.read_bytes()
    assert b"network.py" not in path.read_bytes()


def test_a_truncated_cache_file_is_replaced(cache_directory):
    network = build_random_network()
    expected = convert_to_onnx(network)
    (path,) = cache_directory.iterdir()
    content = path.read_bytes()
    for size in (0, len(content) // 2):
        path.write_bytes(content[:size])
        assert convert_to_onnx(network) == expected
        assert path.read_bytes() == content


def test_conversion_succeeds_when_the_cache_directory_cannot_be_created(cache_directory, tmp_path):
    cache_directory.parent.touch()
    assert_conversion_matches_torch(build_random_network(), tmp_path)


def test_conversion_succeeds_without_a_home_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(Path, "home", Mock(side_effect=RuntimeError))
    assert_conversion_matches_torch(build_random_network(), tmp_path)


def test_tracing_prints_nothing(cache_directory):
    script = (
        "from coterie.settings.model import ModelSettings\n"
        "from coterie.training.network import Network\n"
        "from coterie.training.onnx_graph import convert_to_onnx\n"
        "convert_to_onnx(Network(ModelSettings()))"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    assert len(list(cache_directory.iterdir())) == 1
