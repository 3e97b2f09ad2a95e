"""Every refusal has a class with its HTTP status, a stable code, and a detail that names the place and the cure."""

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


class BadRequest(RollstitchError):
    status = 400


class Unauthorized(RollstitchError):
    status = 401


class Forbidden(RollstitchError):
    status = 403


class NotFound(RollstitchError):
    status = 404


class MethodNotAllowed(RollstitchError):
    status = 405


class NotAcceptable(RollstitchError):
    status = 406


class Stalled(RollstitchError):
    status = 408


class Conflict(RollstitchError):
    """The input is well formed, but the rollout's state refuses it."""

    status = 409


class Gone(Conflict):
    status = 410


class UnsupportedMedia(RollstitchError):
    status = 415


class Invalid(RollstitchError):
    """The input is wrong, whatever the store holds."""

    status = 422


class TooLarge(Invalid):
    status = 413


class Rejected(Invalid):
    """A pushed record was not stored."""


class RejectedByState(Rejected):
    status = 409


class Unavailable(RollstitchError):
    """The service or its store cannot answer now; asking again will help."""

    status = 503


class Overloaded(Unavailable):
    status = 429


class BadGateway(Unavailable):
    status = 502


class GatewayTimeout(Unavailable):
    status = 504


class NoRoom(Unavailable):
    status = 507


_BY_STATUS = {
    kind.status: kind
    for kind in (
        *(BadRequest, Unauthorized, Forbidden, NotFound, MethodNotAllowed, NotAcceptable, Stalled, Conflict, Gone),
        *(UnsupportedMedia, Invalid, TooLarge, Unavailable, Overloaded, BadGateway, GatewayTimeout, NoRoom),
    )
}


def error_for(status: int, code: str, detail: str) -> RollstitchError:
    """The error that a reply describes."""
    return _BY_STATUS.get(status, RollstitchError)(code, detail)


def shown(value: Any) -> str:
    """A user's value, short enough for a message."""
    if isinstance(value, dict | list | tuple):
        return "an object" if isinstance(value, dict) else "a list"
    text = ascii(value[:80] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 60 else text[:57] + "..."
