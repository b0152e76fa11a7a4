"""The map job: computes the active release's 2-D layout, separately so as not to delay it."""

from typing import Any

import numpy as np

from coterie.common.arrow_io import map_arrow_table
from coterie.communities.map_layout import compute_map_layout
from coterie.context import AppContext
from coterie.db import jobs, releases, shared_state
from coterie.registry import fetch_verified_release
from coterie.releases.manifest import USERS_FILE
from coterie.releases.release import Release
from coterie.settings import Settings


def run_map_layout(settings: Settings, lease_token: str) -> dict[str, Any]:
    """Store the layout as (row, x, y) points, and return their count.

    The layout is aligned with that of the newest retained release that has one.
    """
    context = AppContext(settings)
    with context.database.begin_read() as tx:
        record = releases.get_active_release(tx)
        stored_maps = [
            (str(retained.folder), points)
            for retained in releases.list_retained_releases(tx)
            if (points := releases.read_map(tx, retained.id))
        ]
    if record is None:
        return {"points": 0}
    with context.create_temp_directory() as temp_directory:
        release = Release(fetch_verified_release(context.storage, record, temp_directory))
        previous_layout = None
        if stored_maps:
            storage_name, previous_points = stored_maps[0]
            previous_directory = context.storage.fetch_directory(storage_name, temp_directory)
            previous_ids = map_arrow_table(previous_directory / USERS_FILE)["user_id"]
            mapped_ids = previous_ids[[row for row, _, _ in previous_points]].fill_null("")
            previous_layout = (
                release.id_index.find_rows(mapped_ids.to_list()),
                np.array(previous_points)[:, 1:],
            )
        rows, coordinates = compute_map_layout(release.embeddings, settings.seed, previous_layout)
        has_user_id = release.users["user_id"][rows].is_not_null().to_numpy()  # null if erased
    points = [
        (int(row), round(float(x), 4), round(float(y), 4))
        for row, (x, y) in zip(rows[has_user_id], coordinates[has_user_id], strict=True)
    ]
    with context.database.begin_write() as tx:
        shared_state.lock_state(tx)
        jobs.require_lease(tx, lease_token)
        # If the release was revised meanwhile, `points` may include a user who is now erased.
        if releases.get_release(tx, record.id).folder == record.folder:
            releases.update_release(tx, record.id, map=points)
    return {"points": len(points)}
