import shutil
from pathlib import Path

import numpy as np
import pytest

from coterie.common.isolation import run_isolated
from coterie.common.types import ignore_progress
from coterie.jobs.rebuild import write_snapshot
from coterie.pipeline.assembly import assemble_release
from coterie.pipeline.building import BuildResult, PreviousBuild, Workspace
from coterie.pipeline.encoding import encode_users
from coterie.pipeline.release_stages import SEQUENTIAL_STAGES
from coterie.releases.manifest import (
    ENCODER_DIRECTORY,
    CorruptReleaseError,
    read_manifest,
    verify_checksums,
)
from coterie.settings import Settings
from tests.helpers import corrupt_file

NORMS_FILE = "norms.npy"


def write_norms(inputs):
    np.save(inputs.output_directory / NORMS_FILE, np.linalg.norm(inputs.embeddings, axis=1))


def assemble_with_extra_stage(settings: Settings, workspace: Workspace) -> BuildResult:
    """Runs in a subprocess, because FAISS must not run in a process that may have used torch."""
    SEQUENTIAL_STAGES.append(write_norms)
    return assemble_release(settings, workspace, PreviousBuild(), ignore_progress)


def test_an_appended_stage_adds_its_file_to_the_release_and_the_manifest(
    built_installation, tmp_path, monkeypatch
):
    settings, workspace = built_installation.context.settings, Workspace(tmp_path)
    (active_directory,) = built_installation.home.glob("releases/*")
    shutil.copytree(active_directory / ENCODER_DIRECTORY, workspace.encoder_directory)
    write_snapshot(settings, workspace)
    encode_users(
        settings,
        workspace.snapshot_directory,
        workspace.encoder_directory,
        workspace.shards_directory,
        ignore_progress,
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    result = run_isolated(
        "tests.pipeline.test_release_stages:assemble_with_extra_stage",
        settings=settings.dump_for_subprocess(),
        workspace=workspace,
    )

    directory = workspace.release_directory
    np.testing.assert_allclose(np.load(directory / NORMS_FILE), np.ones(240), atol=1e-5)
    expected_files = {*read_manifest(active_directory).checksums, NORMS_FILE}
    assert read_manifest(directory).checksums.keys() == expected_files
    verify_checksums(directory, result["checksum"])
    corrupt_file(directory / NORMS_FILE)
    with pytest.raises(CorruptReleaseError, match=NORMS_FILE):
        verify_checksums(directory, result["checksum"])
