import subprocess
import sys

import numpy as np
import polars as pl
import pytest

from coterie.features.snapshot import build_snapshot
from coterie.inference.encoder import UserEncoder
from coterie.settings.model import ModelSettings
from coterie.training.fitting import fit_encoder
from tests.synthetic_data import generate_shop

SHOP = generate_shop()
USER_EVENTS = SHOP.events.filter(pl.col("user_id") == "u000007")


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    """A random initialisation makes training improve the model, so its heads are not zero."""
    directory = tmp_path_factory.mktemp("encoder")
    settings = ModelSettings(
        start="random", width=8, passes=99, anchors=32, max_steps=40, word_weight=0.3
    )
    fit_encoder(SHOP.build_snapshot(), settings, 0, directory)
    return directory


@pytest.fixture(scope="module")
def encoder(encoder_directory):
    return UserEncoder(encoder_directory)


def test_embeddings_are_unit_length_float32_rows(encoder):
    embeddings = encoder.encode_snapshot(SHOP.build_snapshot())
    assert (embeddings.shape, embeddings.dtype) == ((240, encoder.width), np.float32)
    assert np.linalg.norm(embeddings, axis=1) == pytest.approx(1, abs=1e-5)


def test_embedding_does_not_depend_on_other_users_or_items(encoder):
    items = SHOP.items.join(USER_EVENTS, on="item_id", how="semi")
    embedding = encoder.encode_snapshot(build_snapshot(USER_EVENTS, items))[0]
    expected = encoder.encode_snapshot(SHOP.build_snapshot())[7]
    assert embedding == pytest.approx(expected, abs=1e-5)


def test_embeddings_do_not_depend_on_chunk_or_batch_size(encoder, monkeypatch):
    expected = encoder.encode_snapshot(SHOP.build_snapshot())
    monkeypatch.setattr("coterie.inference.encoder.CHUNK_EVENTS", 500)
    monkeypatch.setattr("coterie.inference.encoder.BATCH_STEPS", 40)
    assert encoder.encode_snapshot(SHOP.build_snapshot()) == pytest.approx(expected, abs=1e-5)


def test_events_years_after_training_give_neighbours_in_the_same_group(encoder):
    events = USER_EVENTS.with_columns(pl.col("timestamp").dt.offset_by("3y"))
    embedding = encoder.encode_snapshot(build_snapshot(events, SHOP.items))[0]
    nearest = np.argsort(-encoder.encode_snapshot(SHOP.build_snapshot()) @ embedding)[:10]
    assert SHOP.groups["group"].gather(nearest).to_list() == [0] * 10


@pytest.mark.parametrize("item_id", ["never seen", None])
def test_unknown_tokens_give_a_unit_embedding_and_a_known_share_of_zero(encoder, item_id):
    unknown_events = USER_EVENTS.with_columns(
        item_id=pl.lit(item_id, pl.String),
        category=pl.lit(None, pl.String),
        event_type=pl.lit("new"),
    )
    assert np.linalg.norm(encoder.encode_snapshot(build_snapshot(unknown_events))) == pytest.approx(
        1
    )
    assert encoder.compute_known_event_share(build_snapshot(unknown_events)).tolist() == [0]
    mixed_snapshot = build_snapshot(pl.concat([USER_EVENTS, unknown_events]))
    assert encoder.compute_known_event_share(mixed_snapshot).tolist() == [0.5]


def test_an_empty_snapshot_gives_no_embeddings(encoder):
    assert encoder.encode_snapshot(build_snapshot(USER_EVENTS.clear())).shape == (0, encoder.width)


def test_loading_an_encoder_imports_no_torch_and_disables_telemetry(encoder_directory):
    script = (
        "import os, pathlib, sys; os.environ.pop('ORT_DISABLE_TELEMETRY', None)\n"
        "from coterie.inference.encoder import UserEncoder\n"
        "assert 'onnxruntime' not in sys.modules\n"
        "UserEncoder(pathlib.Path(sys.argv[1]))\n"
        "assert 'torch' not in sys.modules and os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    subprocess.run([sys.executable, "-c", script, encoder_directory], check=True)
