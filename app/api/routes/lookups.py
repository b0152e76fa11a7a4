"""The two routes that a shop calls on every page view. Both are served from memory."""

from typing import Annotated

from fastapi import Query, Request
from fastapi.concurrency import run_in_threadpool

from app.api.authorization import create_authorized_router
from app.api.paths import UserIdPath
from app.api.runtime import get_context, get_serving_state
from coterie.queries.communities import Membership, get_membership
from coterie.queries.similar import SimilarityQuery, SimilarUsers, find_similar_users
from coterie.serving.state import ServingState
from coterie.serving.user_embeddings import UserEmbedding, find_in_memory, get_user_embedding

# Up to this k, an unfiltered search takes less time than a dispatch to the thread pool.
MAX_INLINE_K = 100

router = create_authorized_router("read", "users")


@router.get("/users/{user_id:text}/similar", name="similar_users")
async def list_similar_users(
    request: Request, user_id: UserIdPath, query: Annotated[SimilarityQuery, Query()]
) -> SimilarUsers:
    state = get_serving_state(request)
    user = await _load_user_embedding(request, state, user_id)
    if query.k <= MAX_INLINE_K and not query.has_filters:
        return find_similar_users(get_context(request), state, user, query)
    return await run_in_threadpool(find_similar_users, get_context(request), state, user, query)


@router.get("/users/{user_id:text}/community", name="community_of_user")
async def get_user_community(request: Request, user_id: UserIdPath) -> Membership:
    state = get_serving_state(request)
    return get_membership(state, await _load_user_embedding(request, state, user_id))


async def _load_user_embedding(
    request: Request, state: ServingState, user_id: str
) -> UserEmbedding:
    """Use the thread pool only for a user who is not in memory, which needs the database."""
    return find_in_memory(state, user_id) or await run_in_threadpool(
        get_user_embedding, get_context(request), state, user_id
    )
