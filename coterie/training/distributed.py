"""Data-parallel training: the torchrun launcher, and the collective operations between ranks.

Without a process group, the collective operations do nothing.
"""

import math
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pydantic import BaseModel
from torch import distributed, nn

from coterie.common.isolation import StageFailedError
from coterie.common.types import ProgressCallback
from coterie.features.snapshot import Snapshot
from coterie.settings.model import ModelSettings

ARGUMENTS_FILE = "arguments.json"
PROGRESS_PREFIX = "progress "  # starts the stdout lines in which rank 0 reports its progress


class DistributedFitArguments(BaseModel):
    """The arguments of `fit_histories` that the launcher passes to every rank."""

    snapshot_rows: list[int]
    settings: ModelSettings
    seed: int
    output_directory: Path
    previous_directory: Path | None


def launch_torchrun(
    sample: Snapshot, arguments: DistributedFitArguments, progress: ProgressCallback
) -> None:
    """Fit an encoder to `sample` in `arguments.settings.processes` processes on this host.

    Raises StageFailedError if torchrun exits with a non-zero status.
    """
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    process_count = arguments.settings.processes
    with TemporaryDirectory(dir=arguments.output_directory) as temp_directory:
        sample_without_ids = replace(sample, users=sample.users.clear(len(sample.users)))
        sample_without_ids.save(Path(temp_directory))
        Path(temp_directory, ARGUMENTS_FILE).write_text(arguments.model_dump_json(), "utf-8")
        command = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={process_count}",
            "-m",
            "coterie.training.torchrun_process",
            temp_directory,
        ]
        thread_count = max((os.cpu_count() or 1) // process_count, 1)
        # PYTHONSAFEPATH keeps the working directory, which may contain any module, off sys.path.
        env = {"OMP_NUM_THREADS": str(thread_count)} | dict(os.environ) | {"PYTHONSAFEPATH": "1"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as launcher:
            assert launcher.stdout
            try:
                for line in launcher.stdout:
                    if line.startswith(PROGRESS_PREFIX):
                        progress(float(line.removeprefix(PROGRESS_PREFIX)))
            except BaseException:
                launcher.terminate()  # torchrun forwards the signal to every rank
                raise
    if launcher.returncode:
        raise StageFailedError(
            f"training in {process_count} processes failed; see the log for the cause, or set "
            "model.processes = 1 to train without torchrun"
        )


def get_rank() -> int:
    """Return the rank of this process, or 0 without a process group."""
    return distributed.get_rank() if distributed.is_initialized() else 0


def average_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """Replace the gradient of each of `parameters` by its mean over all ranks."""
    if not distributed.is_initialized():
        return
    for parameter in parameters:
        if parameter.grad is None:  # another rank's batch may have produced a gradient for it
            parameter.grad = torch.zeros_like(parameter)
        distributed.all_reduce(parameter.grad)
        parameter.grad /= distributed.get_world_size()


def check_parameters_synchronized(parameters: Sequence[nn.Parameter]) -> None:
    """Raise RuntimeError if the summed norm of `parameters` differs from rank 0's.

    Ranks that had diverged would otherwise train different models without any error.
    """
    if not distributed.is_initialized():
        return
    local_norm = sum(parameter.detach().double().norm().item() for parameter in parameters)
    expected_norm = broadcast_from_rank_zero(local_norm)
    if not math.isclose(local_norm, expected_norm, rel_tol=1e-5):
        raise RuntimeError(
            f"rank {get_rank()}: parameter norm is {local_norm}, but {expected_norm} on rank 0"
        )


def broadcast_from_rank_zero(value: float) -> float:
    """Return rank 0's `value`, so that rounding errors cannot make ranks branch differently."""
    if not distributed.is_initialized():
        return value
    tensor = torch.tensor(value, dtype=torch.float64)
    distributed.broadcast(tensor, src=0)
    return tensor.item()
