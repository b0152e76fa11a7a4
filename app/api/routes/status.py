"""Routes that report on the model, the data and the process, including probes and metrics."""

import asyncio
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel, Field

from app.api.authorization import authorize_key, create_authorized_router, get_bearer_token
from app.api.runtime import get_context, get_runtime, get_serving_state
from coterie.queries import data_summary, model_report, status
from coterie.serving.poller import PollerProblem

router = create_authorized_router("read", "status")
analyst_router = create_authorized_router("analyst", "status")
probe_router = APIRouter(tags=["status"])


class LivenessResponse(BaseModel):
    status: Literal["ok"] = "ok"


class ReadinessResponse(BaseModel):
    status: Literal["ready", "degraded", "unready"]
    release: int | None
    problems: list[PollerProblem] = Field(description="The server log has the causes.")


@router.get("/model", name="model_report")
def get_model_report(request: Request) -> model_report.ModelReport:
    """Return the metrics that were measured when the active release was built."""
    return model_report.get_model_report(get_serving_state(request))


@router.get("/releases", name="list_releases")
def list_releases(request: Request) -> status.ReleaseList:
    return status.list_releases(get_context(request))


@analyst_router.get("/status", name="service_status")
def get_status(request: Request) -> status.ServiceStatus:
    return status.get_status(get_context(request))


@analyst_router.get("/data", name="data_summary")
def get_data_summary(request: Request) -> data_summary.DataSummary:
    """Return event counts by day and type, recent rejections and recent imports."""
    return data_summary.get_data_summary(get_context(request))


@probe_router.get("/healthz", name="liveness")
async def check_liveness() -> LivenessResponse:
    return LivenessResponse()


@probe_router.get("/readyz", name="readiness", responses={503: {"model": ReadinessResponse}})
async def check_readiness(request: Request, response: Response) -> ReadinessResponse:
    """A process that has problems but can still serve reads responds 200, as `degraded`."""
    poller = get_runtime(request).poller
    loaded_release, problems = poller.state.loaded_release, poller.problems
    readiness = ReadinessResponse(
        status="ready" if not problems else "degraded" if loaded_release else "unready",
        release=loaded_release.record.id if loaded_release else None,
        problems=problems,
    )
    response.status_code = 503 if readiness.status == "unready" else 200
    return readiness


@probe_router.get(
    "/metrics",
    name="metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
async def get_metrics(request: Request) -> Response:
    """Return Prometheus metrics. This requires the read key, unless `open_metrics` is set."""
    if not get_context(request).settings.open_metrics:
        authorize_key(request, get_bearer_token(request), "read")
    # Use asyncio's executor, because the handlers' thread pool is exhausted under overload.
    exposition = await asyncio.to_thread(get_runtime(request).metrics.render_exposition)
    return Response(exposition, media_type=CONTENT_TYPE_PLAIN_0_0_4)
