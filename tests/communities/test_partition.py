import subprocess
import sys

import numpy as np
import pytest
from sklearn.preprocessing import normalize

from coterie.communities.partition import Partition
from tests.communities.factories import build_communities, generate_continuum_shop
from tests.synthetic_data import generate_shop


@pytest.fixture(scope="module")
def build():
    return build_communities(generate_continuum_shop().build_snapshot())


def test_a_loaded_partition_assigns_a_memory_mapped_table_like_single_rows(build, tmp_path):
    build.detected.partition.save(tmp_path)
    np.save(tmp_path / "table.npy", np.tile(build.embeddings, (12, 1)))
    partition = Partition.load(tmp_path)
    bulk = partition.assign_users(np.load(tmp_path / "table.npy", mmap_mode="r"))
    assert np.array_equal(bulk.community, np.tile(build.assignment.community, 12))
    assert partition.method == build.detected.summary.method
    for row in range(0, len(build.embeddings), 45):
        single = partition.assign_users(build.embeddings[row : row + 1])
        assert (single.community[0], single.niche[0]) == (bulk.community[row], bulk.niche[row])
        assert single.strength[0] == pytest.approx(bulk.strength[row], abs=1e-4)


def test_runners_up_are_other_communities_in_descending_strength(build):
    assignment = build.assignment
    ids = np.column_stack([assignment.community, assignment.runners_up])
    strengths = np.column_stack([assignment.strength, assignment.runner_up_strengths])
    assert all(len(set(row) & set(build.names)) == 3 for row in ids)
    assert (np.diff(strengths, axis=1) <= 0).all()
    assert (strengths.sum(axis=1) <= 1 + 1e-6).all()


def test_a_user_between_two_communities_has_a_lower_strength_than_members():
    separated_build = build_communities(generate_shop().build_snapshot())
    partition = separated_build.detected.partition
    midpoint = partition.assign_users(normalize(partition.centres[:1] + partition.centres[1:2]))
    assert midpoint.strength[0] < 0.75 < 0.95 < np.median(separated_build.assignment.strength)
    assert {midpoint.community[0], midpoint.runners_up[0, 0]} == set(partition.ids[:2])


def test_outlier_scores_are_independent_of_event_counts():
    rng = np.random.default_rng(0)
    separated_build = build_communities(generate_shop().build_snapshot())
    partition, event_counts = separated_build.detected.partition, rng.integers(3, 100, 3000)
    noise_scales = 0.4 / np.sqrt(event_counts)
    outlier_rows = np.flatnonzero(event_counts > 50)[:10]
    # The outliers remain closer to their centroid than the least active users are.
    noise_scales[outlier_rows] *= 2.2
    noise = rng.normal(size=(len(event_counts), partition.centres.shape[1])) * noise_scales[:, None]
    embeddings = normalize(partition.centres[np.arange(len(event_counts)) % 4] + noise)
    scores = partition.compute_outlier_scores(
        embeddings, partition.assign_users(embeddings), event_counts
    )
    assert set(np.argsort(-scores)[:10]) == set(outlier_rows)
    assert abs(np.corrcoef(scores, event_counts)[0, 1]) < 0.1


def test_serving_modules_import_no_heavy_library():
    code = (
        "import sys, coterie.communities.partition, coterie.communities.schemas;"
        "print(sorted({'hdbscan', 'scipy', 'sklearn', 'polars', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
