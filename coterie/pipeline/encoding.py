"""Encodes a snapshot's users in shards of `shard_users`, and merges the encoded shards."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from coterie.common.types import FloatArray, IntArray, ProgressCallback
from coterie.features.snapshot import Snapshot
from coterie.inference.encoder import UserEncoder, has_enough_history
from coterie.settings import Settings

SHARD_EMBEDDINGS_FILE = "embeddings.npy"  # float32 [users with enough history, width]
SHARD_MASK_FILE = "enough.npy"  # bool [users], true for those users


def encode_users(
    settings: Settings,
    snapshot_directory: Path,
    encoder_directory: Path,
    output_directory: Path,
    progress: ProgressCallback,
) -> None:
    """Write each shard's embeddings and mask to a subdirectory of `output_directory`."""
    snapshot, encoder = Snapshot.load(snapshot_directory), UserEncoder(encoder_directory)
    for name, shard, completed_share in _iter_shards(snapshot, settings.shard_users):
        mask = has_enough_history(shard, encoder)
        (output_directory / name).mkdir(parents=True)
        np.save(
            output_directory / name / SHARD_EMBEDDINGS_FILE, encoder.encode_snapshot(shard)[mask]
        )
        np.save(output_directory / name / SHARD_MASK_FILE, mask)
        progress(completed_share)


def split_snapshot(settings: Settings, snapshot_directory: Path, output_directory: Path) -> None:
    """Save each shard as a snapshot in a subdirectory of `output_directory`."""
    for name, shard, _ in _iter_shards(Snapshot.load(snapshot_directory), settings.shard_users):
        shard.save(output_directory / name)


def merge_shards(shards_directory: Path, output_path: Path) -> tuple[IntArray, FloatArray]:
    """Move the shards' embeddings into one .npy file at `output_path`.

    Return the snapshot rows of the users who have an embedding, [users], and the memory-mapped
    embeddings, [users, width].
    """
    shards = sorted(path.parent for path in shards_directory.rglob(SHARD_MASK_FILE))
    rows = np.flatnonzero(np.concatenate([np.load(shard / SHARD_MASK_FILE) for shard in shards]))
    width = np.load(shards[0] / SHARD_EMBEDDINGS_FILE, mmap_mode="r").shape[1]
    # Not through a memory map: on a full disk, a write to one raises SIGBUS instead of OSError.
    with output_path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), width)}
        np.lib.format.write_array_header_1_0(file, header)
        for shard in shards:
            np.load(shard / SHARD_EMBEDDINGS_FILE).astype("<f4", copy=False).tofile(file)
            (shard / SHARD_EMBEDDINGS_FILE).unlink()
    return rows, np.asarray(np.load(output_path, mmap_mode="r"))


def _iter_shards(snapshot: Snapshot, shard_size: int) -> Iterator[tuple[str, Snapshot, float]]:
    """Yield each shard's name, its snapshot, and the share of all users up to its end."""
    user_count = len(snapshot.users)
    for start in range(0, user_count, shard_size):
        end = min(start + shard_size, user_count)
        yield f"{start:012}", snapshot.slice_users(start, end), end / user_count
