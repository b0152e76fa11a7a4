"""pytorch-lifestream's CoLES for 1,500 steps, then the encoding of every user: EVENTS_FILE."""

import sys

import polars as pl
import torch
from ptls.data_load.utils import collate_feature_dict
from ptls.frames.coles import ColesDataset, CoLESModule
from ptls.frames.coles.split_strategy import SampleSlices
from ptls.nn import RnnSeqEncoder, TrxEncoder

EMBEDDING_WIDTHS = {"item_id": 64, "category": 32, "event_type": 4}
STEP_COUNT = 1_500
BATCH_SIZE = 64
MIN_VALUE_COUNT = 5  # rarer values share one index
MAX_SEQUENCE_LENGTH = 200  # when encoding


def main(events_path: str) -> None:
    events = pl.read_parquet(events_path).sort("timestamp")
    for name in EMBEDDING_WIDTHS:
        frequent_values = (
            pl.col(name).filter(pl.len().over(name) >= MIN_VALUE_COUNT).drop_nulls().unique()
        )
        vocabulary = events.select(frequent_values).to_series()
        events = events.with_columns(
            pl.col(name).replace_strict(vocabulary, range(2, len(vocabulary) + 2), default=1)
        )
    histories = [
        {name: rows[name].to_torch() for name in EMBEDDING_WIDTHS}
        | {"event_time": torch.arange(len(rows))}
        for rows in events.partition_by("user_id")
    ]
    embedding_sizes = {
        name: {"in": events[name].max() + 1, "out": width}
        for name, width in EMBEDDING_WIDTHS.items()
    }
    encoder = RnnSeqEncoder(TrxEncoder(embeddings=embedding_sizes), hidden_size=128, type="gru")
    module = CoLESModule(encoder)
    dataset = ColesDataset(histories, SampleSlices(split_count=5, cnt_min=25, cnt_max=100))
    optimizer = torch.optim.Adam(module.parameters(), lr=0.003)
    for _ in range(STEP_COUNT):
        indices = torch.randperm(len(histories))[:BATCH_SIZE].tolist()
        batch = dataset.collate_fn([dataset[index] for index in indices])
        loss = module._loss(*module.shared_step(*batch))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    module.eval()
    with torch.no_grad():
        for start in range(0, len(histories), 256):
            truncated = [
                {name: column[-MAX_SEQUENCE_LENGTH:] for name, column in history.items()}
                for history in histories[start : start + 256]
            ]
            module(collate_feature_dict(truncated))


if __name__ == "__main__":
    main(*sys.argv[1:])
