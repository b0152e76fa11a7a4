import os
import subprocess
import sys

import numpy as np
import pytest

from coterie.releases.index import MAX_FLAT_INDEX_SIZE, NeighbourIndex

parametrize_codecs = pytest.mark.parametrize("width", [24, 23], ids=["4-bit codes", "8-bit codes"])


def generate_points(count, width=24):
    """Return overlapping clusters, in which probing one list misses many neighbours."""
    rng = np.random.default_rng(0)
    points = rng.normal(size=(40, width))[rng.integers(40, size=count)]
    points += rng.normal(size=(count, width))
    return (points / np.linalg.norm(points, axis=1, keepdims=True)).astype(np.float32)


@parametrize_codecs
def test_a_saved_index_has_the_recall_that_it_reports(tmp_path, width):
    points = generate_points(3 * MAX_FLAT_INDEX_SIZE, width)
    index, reported_recall = NeighbourIndex.build(points, seed=0)
    index.save(tmp_path / "índice")
    assert ((tmp_path / "índice").stat().st_size < points.nbytes / 4) == (width == 24)

    candidates = NeighbourIndex.load(tmp_path / "índice").search_candidates(points[:300], 11)

    nearest = np.argsort(-points[:300] @ points.T)[:, 1:11]
    recall = np.mean([np.isin(*pair) for pair in zip(nearest, candidates, strict=True)])
    assert 0.95 <= reported_recall < 1
    assert recall == pytest.approx(reported_recall, abs=0.02)


@parametrize_codecs
@pytest.mark.parametrize("count", [500, 2 * MAX_FLAT_INDEX_SIZE])
def test_a_removed_row_is_not_returned_and_the_others_keep_their_numbers(count, width):
    points = generate_points(count, width)
    index, _ = NeighbourIndex.build(points, seed=0)
    index.remove_rows(np.array([3, 4]))
    assert not np.isin([3, 4], index.search_candidates(points[3:5], 5)).any()
    assert all(row in index.search_candidates(points[[row]], 1) for row in range(5, 20))


@parametrize_codecs
def test_the_saved_file_does_not_depend_on_a_removed_row(tmp_path, width):
    """The last row is in no training sample with this seed, and is last in its inverted list."""
    points = generate_points(3 * MAX_FLAT_INDEX_SIZE, width)
    contents_before, contents_after = set(), set()
    for perturbation in (0, 0.25):
        points[-1, 0] += perturbation
        index, _ = NeighbourIndex.build(points, seed=1)
        for contents in (contents_before, contents_after):
            index.save(tmp_path / "index")
            contents.add((tmp_path / "index").read_bytes())
            index.remove_rows(np.array([len(points) - 1]))
    assert (len(contents_before), len(contents_after)) == (2, 1)


@parametrize_codecs
@pytest.mark.parametrize("k", [100, 1000])
def test_recall_holds_for_many_neighbours(width, k):
    points = generate_points(3 * MAX_FLAT_INDEX_SIZE, width)
    candidates = NeighbourIndex.build(points, seed=0)[0].search_candidates(points[:50], k)
    nearest = np.argsort(-points[:50] @ points.T)[:, :k]
    assert np.mean([np.isin(*pair) for pair in zip(nearest, candidates, strict=True)]) >= 0.95


THREAD_COUNT_SCRIPT = """
import os, sys, numpy
from coterie.releases.index import NeighbourIndex
index, points = NeighbourIndex.load(sys.argv[1]), numpy.load(sys.argv[2])
initial_count = len(os.listdir("/proc/self/task"))
for k in (11, 500):
    index.search_candidates(points[:1], k)
print(len(os.listdir("/proc/self/task")) - initial_count)
"""


@parametrize_codecs
@pytest.mark.parametrize("kind", ["release", "overlay"])
def test_one_search_starts_no_thread(tmp_path, width, kind):
    """OpenMP's threads busy-wait, which makes two API processes slower than one."""
    points = generate_points(2 * MAX_FLAT_INDEX_SIZE, width)
    index_path, points_path = tmp_path / "index", tmp_path / "points.npy"
    index, _ = NeighbourIndex.build(points, seed=0)
    if kind == "overlay":
        index = index.build_with_same_centroids(points, index.assign_lists(points))
    index.save(index_path)
    np.save(points_path, points)
    command = [sys.executable, "-c", THREAD_COUNT_SCRIPT, index_path, points_path]
    assert int(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "2"})) == 0


def test_recall_holds_in_clusters_of_near_duplicates():
    rng = np.random.default_rng(0)
    points = generate_points(6)[rng.integers(6, size=2 * MAX_FLAT_INDEX_SIZE)]
    points += rng.normal(scale=0.02, size=points.shape)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    assert NeighbourIndex.build(points, seed=0)[1] >= 0.95
