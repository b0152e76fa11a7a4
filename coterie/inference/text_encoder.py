"""Embeds text with a pretrained sentence encoder. It requires the `content` extra."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from coterie.common.isolation import run_isolated
from coterie.common.types import FloatArray
from coterie.inference.onnx_sessions import open_onnx_session

BATCH_SIZE = 64
MAX_TOKENS = 64  # enough for a title or a short query


class TextEncoder:
    """The sentence encoder `model`, cached under `home` as ONNX.

    The first use on a host downloads and exports the model in a subprocess, so that the serving
    process does not import torch.
    """

    def __init__(self, model: str, home: Path) -> None:
        from tokenizers import Tokenizer

        directory = home / "cache" / "text" / xxh3_64_hexdigest(model.encode())
        with FileLock(directory.with_suffix(".lock")):
            if not directory.exists():
                run_isolated(
                    "coterie.inference.text_export:export_text_encoder",
                    model=model,
                    output_directory=directory,
                )
        self._tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
        self._tokenizer.enable_truncation(MAX_TOKENS)
        self._tokenizer.enable_padding()
        self._session = open_onnx_session(directory / "model.onnx")

    def encode_texts(self, texts: Sequence[str]) -> FloatArray:
        """Return unit-length embeddings: [texts, width]."""
        order = np.argsort([len(text) for text in texts], kind="stable")  # minimises padding
        width = self._session.get_outputs()[0].shape[1]
        embeddings = np.empty((len(texts), width), np.float32)
        for start in range(0, len(texts), BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            # Catalogues are often in upper case, which is rare in these models' training data.
            encodings = self._tokenizer.encode_batch([texts[row].lower() for row in rows])
            inputs = {
                "ids": np.array([encoding.ids for encoding in encodings]),
                "mask": np.array([encoding.attention_mask for encoding in encodings]),
            }
            embeddings[rows] = self._session.run(None, inputs)[0]
        return embeddings
