"""Maps exceptions to HTTP responses. The body of every error response is `{code, message}`."""

import errno
import logging
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from coterie.common.errors import (
    ConflictError,
    CoterieError,
    GoneError,
    InvalidInputError,
    NotFoundError,
    TooLargeError,
    UnavailableError,
)

log = logging.getLogger(__name__)

RETRY_AFTER_SECONDS = 2
MAX_REPORTED_VALIDATION_ERRORS = 5


class ErrorResponse(BaseModel):
    code: str
    message: str


class UnauthorizedError(CoterieError):
    code = "unauthorized"


class ForbiddenError(CoterieError):
    code = "forbidden"


ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorResponse, "description": "The request is invalid or not permitted."},
    503: {"model": ErrorResponse, "description": "Try again after `Retry-After` seconds."},
}
_STATUS_BY_ERROR_TYPE: dict[type, int] = {
    InvalidInputError: 422,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    GoneError: 410,
    TooLargeError: 413,
    UnavailableError: 503,
}
_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    503: {"Retry-After": str(RETRY_AFTER_SECONDS)},
}
_CODE_BY_STATUS = {404: "not_found", 405: "method_not_allowed", 413: "too_large"}


def register_error_handlers(app: FastAPI) -> None:
    for error_type in (CoterieError, RequestValidationError, HTTPException, OSError, Exception):
        app.add_exception_handler(error_type, _handle_error)


def build_error_response(error: Exception) -> JSONResponse:
    """Return the response for `error`. An unexpected one gets a 500 that omits its message."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = UnavailableError("the disk is full", "disk_full")
    if isinstance(error, CoterieError):
        status = next(filter(None, map(_STATUS_BY_ERROR_TYPE.get, type(error).__mro__)), 500)
        return _build_response(status, error.code, str(error), **error.details)
    if isinstance(error, RequestValidationError):
        # FastAPI's default response echoes the input, and fails on NaN or a lone surrogate in it.
        messages = (
            f"{'.'.join(map(str, detail['loc'][1:])) or 'body'}: {detail['msg']}"
            for detail in error.errors()[:MAX_REPORTED_VALIDATION_ERRORS]
        )
        return _build_response(422, "bad_input", "; ".join(messages))
    if isinstance(error, HTTPException):
        response = _build_response(
            error.status_code, _CODE_BY_STATUS.get(error.status_code, "bad_input"), error.detail
        )
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, OSError):  # uvicorn logs every other exception type itself.
        log.error("a request failed", exc_info=error)
    return _build_response(500, "internal_error", "internal error; the server log has the cause")


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    return build_error_response(error)


def _build_response(status: int, code: str, message: str, **details: object) -> JSONResponse:
    encodable_message = message[:2000].encode(errors="replace").decode()
    body = {"code": code, "message": encodable_message, **details}
    return JSONResponse(body, status, _HEADERS_BY_STATUS.get(status))
