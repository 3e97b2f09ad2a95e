"""Every refusal has an HTTP status, a stable code, and a detail that names the place and the cure."""

from typing import Any


class RollstitchError(Exception):
    """The root of every error that the service and the clients raise."""

    status = 500

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class Invalid(RollstitchError):
    """The input is wrong, whatever the store holds."""

    status = 422


class TooLarge(Invalid):
    status = 413


class Rejected(Invalid):
    """A pushed record was not stored."""


class NotFound(RollstitchError):
    status = 404


class Conflict(RollstitchError):
    """The input is well formed, but the rollout's state refuses it."""

    status = 409


class Gone(Conflict):
    status = 410


class Unavailable(RollstitchError):
    """The service or its store cannot answer now; asking again will help."""

    status = 503


def error_for(status: int, code: str, detail: str) -> RollstitchError:
    kinds = {kind.status: kind for kind in (Invalid, TooLarge, NotFound, Conflict, Gone, Unavailable)}
    error = kinds.get(status, Unavailable if status in (429, 502, 504, 507) else RollstitchError)(code, detail)
    error.status = status
    return error


def shown(value: Any) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, dict | list | tuple):
        return "an object" if isinstance(value, dict) else "a list"
    text = ascii(value[:80] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 60 else text[:57] + "..."
