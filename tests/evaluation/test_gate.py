from datetime import timedelta

import numpy as np
import pytest

from coterie.common.errors import ModelRejectedError
from coterie.evaluation.gate import check_publishable
from coterie.evaluation.report import ForesightScore, HeldOutScores, TrainingReport
from coterie.settings.model import ModelSettings

DAY = timedelta(days=1)
SETTINGS = ModelSettings()


def normalize_vectors(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


EMBEDDINGS = normalize_vectors(np.random.default_rng(0).normal(size=(200, 8)))


def build_report(model, svd=1.0, previous=1.0, lift=1.2, error=0.02):
    scores = {"model": model, "untrained": svd, "rfm": 0.1, "svd": svd, "previous": previous}
    held_out = HeldOutScores(
        users=1000,
        compared_by="item",
        previous_lift=lift,
        **{
            name: ForesightScore(foresight=foresight, error=error, discovery=0)
            for name, foresight in scores.items()
        },
    )
    return TrainingReport.model_construct(held_out=held_out)


def test_non_finite_embeddings_are_rejected_at_any_release_age():
    embeddings = EMBEDDINGS.copy()
    embeddings[-1, 0] = np.nan
    with pytest.raises(ModelRejectedError, match="not finite"):
        check_publishable(build_report(1.2), embeddings, 100 * DAY, SETTINGS)


@pytest.mark.parametrize("noise", [0, 0.03])
def test_collapsed_embeddings_are_rejected_without_an_active_release(noise):
    with pytest.raises(ModelRejectedError, match="collapsed"):
        check_publishable(
            build_report(1.2), normalize_vectors(1 + noise * EMBEDDINGS), None, SETTINGS
        )


def test_duplicate_embeddings_do_not_count_as_collapse():
    embeddings = np.vstack([EMBEDDINGS[:20], np.tile(EMBEDDINGS[0], (9000, 1))])
    check_publishable(build_report(1.2), embeddings, DAY, SETTINGS)


def test_a_significantly_worse_model_is_rejected_with_both_scores():
    with pytest.raises(ModelRejectedError, match=r"0\.50.*1\.20"):
        check_publishable(build_report(0.5), EMBEDDINGS, DAY, SETTINGS)


@pytest.mark.parametrize(
    ("report", "release_age", "settings"),
    [
        pytest.param(build_report(1.1), DAY, SETTINGS, id="slightly worse"),
        pytest.param(build_report(1.2, previous=5), DAY, SETTINGS, id="previous score is biased"),
        pytest.param(build_report(0.3, svd=0.25), DAY, SETTINGS, id="baseline is also lower"),
        pytest.param(build_report(0.5, error=0.3), DAY, SETTINGS, id="within noise"),
        pytest.param(build_report(0.5), 8 * DAY, SETTINGS, id="stale release"),
        pytest.param(build_report(0.5), None, SETTINGS, id="no active release"),
        pytest.param(build_report(-1), DAY, SETTINGS.with_overrides(gate_share=0), id="disabled"),
        pytest.param(TrainingReport.model_construct(), DAY, SETTINGS, id="no held-out scores"),
    ],
)
def test_an_acceptable_model_passes_the_gate(report, release_age, settings):
    check_publishable(report, EMBEDDINGS, release_age, settings)
