"""Opens an ONNX network, on a GPU if the installed onnxruntime can use one."""

import os
from pathlib import Path
from typing import Any

PREFERRED_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


def open_onnx_session(path: Path, thread_count: int = 0) -> Any:
    """Return an `onnxruntime.InferenceSession`. A `thread_count` of 0 uses every core."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it at import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    providers = [
        name for name in PREFERRED_PROVIDERS if name in onnxruntime.get_available_providers()
    ]
    return onnxruntime.InferenceSession(path, options, providers)
