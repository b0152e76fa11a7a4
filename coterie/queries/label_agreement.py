"""Measures the agreement between the communities and external labels of the users."""

from pathlib import Path

import polars as pl

from coterie.common.errors import InvalidInputError
from coterie.context import AppContext
from coterie.evaluation.metrics import compute_label_agreement
from coterie.events.schemas import TRAIT_SCHEMA
from coterie.queries.schemas import ReleaseResponse, ResponseModel
from coterie.readers import ReadOptions, open_table
from coterie.serving.state import ServingState


class LabelAgreement(ResponseModel):
    label: str
    """The name of the label column."""
    users: int
    """The number of users who have both this label and an embedding."""
    ami: float
    """Adjusted mutual information."""
    nmi: float
    """Normalised mutual information."""


class LabelAgreementResponse(ReleaseResponse):
    labels: list[LabelAgreement]


def compare_with_labels(
    context: AppContext, state: ServingState, path: Path
) -> LabelAgreementResponse:
    """Read `path` as a file of user traits, and return the agreement with each of its columns.

    Raise InvalidInputError if no labelled user has an embedding.
    """
    with context.create_temp_directory() as temp_directory:
        batches = open_table(path, ReadOptions(kind="users"), temp_directory).iter_batches()
        labels = pl.concat([TRAIT_SCHEMA.to_frame(), *(batch.rows for batch in batches)])
    labels = labels.with_columns(row=state.find_rows(labels["user_id"].to_list()))
    labels = labels.filter(pl.col("row") >= 0)
    if labels.is_empty():
        raise InvalidInputError(f"no user in {path.name} has both a label and an embedding")
    community_ids = state.embedding_table.users["community_id"]
    return LabelAgreementResponse(
        release=state.release_id,
        labels=[
            LabelAgreement(
                label=name,
                users=len(group),
                **compute_label_agreement(
                    community_ids[group["row"]].to_numpy(), group["value"].to_numpy()
                ),
            )
            for (name,), group in labels.group_by("name", maintain_order=True)
        ],
    )
