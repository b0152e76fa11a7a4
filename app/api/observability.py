"""Assigns each request an id, records it in the metrics and logs it, unless it is a routine GET."""

import itertools
import logging
import re
import secrets
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.api.errors import build_error_response
from app.logs import request_id
from app.metrics import Metrics

log = logging.getLogger(__name__)

INGEST_RESPONSE_KEY = "coterie.ingest_response"  # Event handlers set this key in the ASGI scope.
_REQUEST_ID_HEADER = b"x-request-id"
_KNOWN_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"))
_match_request_id = re.compile(rb"[\w.:-]{1,64}").fullmatch


class ObservabilityMiddleware:
    """Written as plain ASGI, because its overhead is added to every lookup."""

    def __init__(self, app: ASGIApp, metrics: Metrics, log_reads: bool) -> None:
        self._app, self._metrics, self._log_reads = app, metrics, log_reads
        self._id_format = secrets.token_hex(4).encode() + b"-%x"
        self._id_counter = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status, raw_id = perf_counter(), 0, self._get_or_create_id(scope)
        # The variable is never reset, because uvicorn logs an exception after this call returns.
        request_id.set(raw_id.decode())

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (_REQUEST_ID_HEADER, raw_id)]
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        except Exception as error:
            if not status:  # A response from the outer exception handler would lack the id.
                await build_error_response(error)(scope, receive, send_with_id)
            raise
        finally:
            self._record_request(scope, status, perf_counter() - start_time)

    def _get_or_create_id(self, scope: Scope) -> bytes:
        for name, value in scope["headers"]:
            if name == _REQUEST_ID_HEADER and _match_request_id(value):
                return bytes(value)
        return self._id_format % next(self._id_counter)

    def _record_request(self, scope: Scope, status: int, seconds: float) -> None:
        """Record only the route template, because paths and query strings contain user ids."""
        route = getattr(scope.get("route"), "path_format", "none")
        method = scope["method"] if scope["method"] in _KNOWN_METHODS else "other"
        self._metrics.count_request(method, route, status, seconds)
        if INGEST_RESPONSE_KEY in scope:
            self._metrics.count_events(scope[INGEST_RESPONSE_KEY])
        # A 404 is routine, because shops look up users who have no events yet.
        if method != "GET" or (status >= 400 and status != 404) or self._log_reads:
            fields = {"method": method, "route": route, "status": status}
            level = logging.WARNING if status >= 500 else logging.INFO
            log.log(level, "request", extra=fields | {"ms": round(seconds * 1000, 1)})
