"""Path parameters. A user id in a path can be any text, including slashes."""

from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import Path
from starlette.convertors import Convertor, register_url_convertor
from starlette.types import ASGIApp, Receive, Scope, Send

from coterie.common.limits import MAX_ID_LENGTH, MAX_INTEGER

UserIdPath = Annotated[str, Path(max_length=MAX_ID_LENGTH, pattern=r"^[^\x00]+$", examples=["1"])]
RecordIdPath = Annotated[int, Path(ge=1, le=MAX_INTEGER, examples=[1])]
UploadIdPath = Annotated[str, Path(pattern=r"^[0-9]+-[0-9a-f]+$")]


class _PercentEncodedConvertor(Convertor[str]):
    regex = "[^/]+"

    def convert(self, value: str) -> str:
        return unquote(value)

    def to_string(self, value: str) -> str:
        return quote(value, safe="")


# This must run on import, because a route looks up its convertors when it is declared.
register_url_convertor("text", _PercentEncodedConvertor())


class RawPathMiddleware:
    """Routes on the percent-encoded path.

    ASGI servers decode %2F before routing, which would split the id `a/b` into two segments.
    A `{name:text}` parameter is decoded after routing instead.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if b"%" in (raw_path := scope.get("raw_path") or b""):
            scope["path"] = raw_path.decode(errors="replace")
        await self._app(scope, receive, send)
