"""Exceptions with messages for the user, and a traceback formatter that omits messages.

The API maps these classes to HTTP responses, and the CLI prints them. `coterie.common.isolation`
looks them up in this module by name, to raise a child process's exception in its parent.
"""

import traceback


class CoterieError(Exception):
    """`code` is a stable identifier for programs. `message` names the cause and any known fix."""

    code = "error"

    def __init__(self, message: str, code: str | None = None, **details: object) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.details = details


class InvalidInputError(CoterieError):
    code = "bad_input"


class TooLargeError(CoterieError):
    code = "too_large"


class NotFoundError(CoterieError):
    code = "not_found"


class GoneError(NotFoundError):
    code = "gone"


class ConflictError(CoterieError):
    """The request is well formed, but the current state does not allow it."""

    code = "conflict"


class UnavailableError(CoterieError):
    """The same request may succeed later."""

    code = "unavailable"


class InsufficientDataError(ConflictError):
    code = "too_little_data"


class ModelRejectedError(CoterieError):
    """The publishing gate rejected a model."""

    code = "rejected"


def format_redacted_traceback(error: BaseException) -> str:
    """Return the tracebacks of `error` and its causes, without messages, which may quote events."""
    sections: list[str] = []
    cause: traceback.TracebackException | None = traceback.TracebackException.from_exception(error)
    while cause:
        class_name = next(cause.format_exception_only()).partition(":")[0].strip()
        sections.insert(
            0, f"Traceback (most recent call last):\n{''.join(cause.stack.format())}{class_name}"
        )
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return "\n".join(sections)
