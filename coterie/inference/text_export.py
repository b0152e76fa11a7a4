"""Exports a pretrained sentence encoder, including its pooling, to ONNX for `TextEncoder`."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from coterie.common.errors import InvalidInputError


class _NormalizedSentenceEncoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        pooled = self.model({"input_ids": ids, "attention_mask": mask})["sentence_embedding"]
        return torch.nn.functional.normalize(pooled)


def export_text_encoder(model: str, output_directory: Path) -> None:
    """Create `output_directory` atomically, with `model.onnx` and the tokeniser's files.

    `model` is a Hugging Face Hub name or a directory. Raises InvalidInputError if it cannot load.
    """
    from sentence_transformers import SentenceTransformer

    try:
        transformer = SentenceTransformer(model, device="cpu")
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InvalidInputError(
            f"setting text_model: cannot load {model}: {cause}", "bad_setting"
        ) from None
    sample = transformer.tokenizer(
        ["a", "a few more words", "two words"], padding=True, return_tensors="pt"
    )
    dynamic_axes = {0: "texts", 1: "tokens"}
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temp_directory:
        staging_directory = Path(temp_directory, "export")
        transformer.tokenizer.save_pretrained(staging_directory)
        torch.onnx.export(
            _NormalizedSentenceEncoder(transformer).eval(),
            (sample["input_ids"], sample["attention_mask"]),
            staging_directory / "model.onnx",
            input_names=["ids", "mask"],
            dynamic_shapes={"ids": dynamic_axes, "mask": dynamic_axes},
            verbose=False,
        )
        staging_directory.rename(output_directory)
