"""An empty route, pgvector search and ORM ingestion behind FastAPI: DATABASE_URL PORT EF_SEARCH."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime

import asyncpg
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

NEIGHBOURS_QUERY = """
SELECT user_id, -(embedding <#> (SELECT embedding FROM vectors WHERE user_id = $1)) AS score
FROM vectors WHERE user_id <> $1
ORDER BY embedding <#> (SELECT embedding FROM vectors WHERE user_id = $1) LIMIT $2"""


class Base(DeclarativeBase):
    pass


class EventRow(Base):
    __tablename__ = "orm_events"
    id: Mapped[int] = mapped_column(primary_key=True)
    user_id: Mapped[str] = mapped_column(index=True)
    event_type: Mapped[str]
    timestamp: Mapped[datetime]
    item_id: Mapped[str | None]
    category: Mapped[str | None]
    value: Mapped[float | None]


class Event(BaseModel):
    user_id: str
    event_type: str
    timestamp: datetime
    item_id: str | None = None
    category: str | None = None
    value: float | None = None


class EventBatch(BaseModel):
    events: list[Event]


class ScoredUser(BaseModel):
    user_id: str
    score: float


def main(database_url: str, port: str, ef_search: str) -> None:
    engine = create_engine(database_url.replace("postgresql:", "postgresql+psycopg:"))
    Base.metadata.create_all(engine)

    async def skip_reset(connection: asyncpg.Connection) -> None:
        """The pool would otherwise spend a round trip on resetting each connection."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        options = {"hnsw.ef_search": ef_search}
        async with asyncpg.create_pool(
            database_url, min_size=4, max_size=4, server_settings=options, reset=skip_reset
        ) as app.state.pool:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/healthz")
    async def get_health() -> None:
        return None

    @app.get("/v1/users/{user_id}/similar")
    async def find_similar_users(user_id: str, k: int = 10) -> dict[str, list[ScoredUser]]:
        rows = await app.state.pool.fetch(NEIGHBOURS_QUERY, user_id, k)
        return {"users": [ScoredUser(**row) for row in rows]}

    @app.post("/v1/events")
    def ingest_events(body: EventBatch) -> dict[str, int]:
        with Session(engine) as session, session.begin():
            session.add_all(EventRow(**dict(event)) for event in body.events)
        return {"accepted": len(body.events)}

    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
