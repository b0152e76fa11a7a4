"""The two-dimensional map of a sample of users."""

from coterie.context import AppContext
from coterie.db import releases
from coterie.queries.schemas import ReleaseResponse, ResponseModel
from coterie.serving.state import ServingState


class MapPoint(ResponseModel):
    user_id: str
    community_id: int
    x: float
    y: float


class UserMap(ReleaseResponse):
    points: list[MapPoint] | None
    """A sample of users. Null until the layout is computed, shortly after the release is built."""


def get_user_map(context: AppContext, state: ServingState) -> UserMap:
    """Return the stored layout with current community ids, omitting users without a live row."""
    table = state.embedding_table
    with context.database.begin_read() as tx:
        layout = releases.read_map(tx, state.release_id)
    if layout is None:
        return UserMap(release=state.release_id, points=None)
    user_ids = table.release.users["user_id"][[row for row, _, _ in layout]].fill_null("").to_list()
    rows = table.find_rows(user_ids).tolist()
    community_ids = table.users["community_id"].to_numpy()
    return UserMap(
        release=state.release_id,
        points=[
            MapPoint(user_id=user_id, community_id=int(community_ids[row]), x=x, y=y)
            for user_id, row, (_, x, y) in zip(user_ids, rows, layout, strict=True)
            if row >= 0
        ],
    )
