"""Serves styles, scripts and Plotly from installed packages, and defines the security headers."""

import gzip
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self' 'unsafe-inline'",  # Plotly inserts its own style elements.
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'self'",
    "form-action 'self'",
    "frame-ancestors 'none'",
)
RESPONSE_HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # Otherwise a browser could mix modules of two versions.
}
PLOTLY_MAX_AGE_SECONDS = 7 * 24 * 3600  # The script is large, and an older version still works.

router = APIRouter()


class StaticAssets(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(RESPONSE_HEADERS)
        return response


@router.get("/dashboard/plotly.js")
def get_plotly_script(request: Request) -> Response:
    headers = RESPONSE_HEADERS | {
        "Cache-Control": f"public, max-age={PLOTLY_MAX_AGE_SECONDS}",
        "Vary": "Accept-Encoding",
    }
    accepts_gzip = "gzip" in request.headers.get("accept-encoding", "")
    if accepts_gzip:
        headers["Content-Encoding"] = "gzip"
    return Response(
        _read_plotly_script(accepts_gzip), media_type="text/javascript", headers=headers
    )


@cache
def _read_plotly_script(compress: bool) -> bytes:
    path = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    content = Path(str(path)).read_bytes()
    return gzip.compress(content, compresslevel=6) if compress else content
