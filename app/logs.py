"""Logging for long-running processes: one line per record, with no keys, events or user ids."""

import json
import logging
import sys
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

from coterie.common.errors import format_redacted_traceback
from coterie.settings import Settings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_VERBOSE_LOGGERS = (
    "alembic",
    "celery",
    "faiss",
    "filelock",
    "kombu",
    "python_multipart",
    "uvicorn",
)
# Any other attribute of a record was passed in `extra`. Celery's `data` repeats the message.
_EXCLUDED_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "color_message", "data"}


def configure_logging(settings: Settings) -> None:
    """Log to standard error. Without `log_format`, a terminal gets text and a pipe gets JSON."""
    as_text = settings.log_format == "text" if settings.log_format else sys.stderr.isatty()
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter(as_text, redact_errors=settings.log_level != "debug"))
    logging.basicConfig(level=settings.log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))


class _LineFormatter(logging.Formatter):
    """Formats a record as JSON or as text.

    With `redact_errors`, tracebacks omit the exception's message, which can contain user data.
    An OSError is never redacted.
    """

    def __init__(self, as_text: bool, redact_errors: bool) -> None:
        super().__init__()
        self._as_text, self._redact_errors = as_text, redact_errors

    def format(self, record: logging.LogRecord) -> str:
        header = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().strip(),
        }
        fields = self._extract_fields(record)
        if not self._as_text:
            return json.dumps(header | fields, default=str)
        traceback = f"\n{fields.pop('trace')}" if "trace" in fields else ""
        pairs = (f"{name}={value}" for name, value in fields.items())
        return " ".join([header["time"], header["level"], header["message"], *pairs]) + traceback

    def _extract_fields(self, record: logging.LogRecord) -> dict[str, Any]:
        fields = vars(record) | {"request_id": request_id.get()}
        if record.exc_info and (error := record.exc_info[1]):
            fields["trace"] = (
                format_redacted_traceback(error)
                if self._redact_errors and not isinstance(error, OSError)
                else self.formatException(record.exc_info)
            )
        return {
            name: value
            for name, value in fields.items()
            if name not in _EXCLUDED_ATTRIBUTES and value is not None
        }
