"""Converts a network to ONNX, tracing each architecture only once.

Tracing takes several seconds. The traced graph takes the weights as inputs, so it contains no
trained values and can be cached. Each conversion replaces those inputs with initializers.
"""

import inspect
import logging
import os
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch
from xxhash import xxh3_128_hexdigest

from coterie.features.sequences import STEP_FEATURE_COUNT
from coterie.settings.model import ModelSettings
from coterie.training.network import Network

INPUT_NAMES = ("vectors", "features")


def convert_to_onnx(network: Network) -> onnx.ModelProto:
    """Return `network` as an ONNX model with INPUT_NAMES as inputs and a dynamic user count."""
    model = _load_or_trace_graph(network.architecture)
    weights = network.state_dict()
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(weights[weight_input.name].cpu().numpy(), weight_input.name)
        for weight_input in model.graph.input[len(INPUT_NAMES) :]
    )
    del model.graph.input[len(INPUT_NAMES) :]
    return model


def _load_or_trace_graph(architecture: dict[str, Any]) -> onnx.ModelProto:
    """Return the cached graph, or trace and cache it. A cache failure only costs a trace."""
    # RuntimeError means that there is no home directory, and the last two that the file is corrupt.
    with suppress(OSError, RuntimeError, ValueError, onnx.checker.ValidationError):
        content = _get_cache_path(architecture).read_bytes()
        onnx.checker.check_model(content)
        return onnx.load_from_string(content)
    model = _trace_graph(architecture)
    with suppress(OSError, RuntimeError):
        path = _get_cache_path(architecture)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as temp_directory:
            onnx.save(model, Path(temp_directory, path.name))
            Path(temp_directory, path.name).replace(path)
    return model


def _get_cache_path(architecture: dict[str, Any]) -> Path:
    """Return a path in the user's cache directory, keyed by all that the graph depends on."""
    key = (
        architecture,
        STEP_FEATURE_COUNT,
        Path(inspect.getfile(Network)).read_bytes(),
        Path(__file__).read_bytes(),
        torch.__version__,
        version("onnxscript"),
    )
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache_directory / "coterie" / f"encoder-{xxh3_128_hexdigest(repr(key).encode())}.onnx"


def _trace_graph(architecture: dict[str, Any]) -> onnx.ModelProto:
    """Return the graph of an untrained network, whose inputs are INPUT_NAMES, then the weights."""
    settings = ModelSettings(**architecture)
    # The example has two users, because torch treats a dimension of size 1 as static.
    example_inputs = tuple(
        torch.zeros(2, settings.history_steps, size)
        for size in (settings.width, STEP_FEATURE_COUNT)
    )
    # The exporter warns about torchvision and its own internals, which users cannot act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Network(settings).eval(),
            example_inputs,
            input_names=INPUT_NAMES,
            dynamic_shapes=[{0: "users"}] * len(INPUT_NAMES),
            optimize=False,  # it would fold the untrained weights into constants
            verbose=False,
        )
    assert program
    graph = program.model.graph
    for name in list(graph.initializers):
        graph.inputs.append(graph.initializers.pop(name))
        graph.inputs[-1].const_value = None
    program.optimize()
    for node in graph:
        node.metadata_props.clear()  # stack traces with local paths, larger than the graph itself
    model: onnx.ModelProto = program.model_proto
    # With these shape annotations onnxruntime fuses SkipLayerNormalization, which is slower on CPU.
    del model.graph.value_info[:]
    return model
