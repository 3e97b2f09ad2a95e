"""A call's URL says whose it is: ``[/runs/{run}]/rollouts/{id}[/attempts/{n}][/side]``, then an API's path."""

import re
from dataclasses import dataclass

from rollstitch.errors import Invalid, shown
from rollstitch.records.fields import checked_id
from rollstitch.wire.arrays import LARGEST_ID

_PATH = re.compile(r"(?:/runs/([^/]*))?/rollouts/([^/]*)(?:/attempts/([^/]*))?(/side)?(/.*)")
_ATTEMPT = re.compile(r"[0-9]{1,10}")

# Keys that the middleware and the app inside it share through the ASGI scope.
ADDRESS = "rollstitch.address"
SOURCE = "rollstitch.source"  # the upstream that a request was prepared for, and must go to
OWN_REQUEST = "rollstitch.own_request"  # the middleware made this request, not an agent


@dataclass(frozen=True, slots=True)
class Address:
    run: str
    rollout_id: str
    attempt: int
    path: str  # the rest of the URL
    is_side: bool = False


def address_in(path: str, default_run: str) -> Address | None:
    """None for a path outside any rollout's URL."""
    if not (match := _PATH.fullmatch(path)):
        return None
    run, rollout_id, attempt, side, rest = match.groups()
    if attempt is not None and not (_ATTEMPT.fullmatch(attempt) and int(attempt) <= LARGEST_ID):
        raise Invalid("invalid_request", f"the URL's attempt is {shown(attempt)}; use a number from 0 to {LARGEST_ID}")
    return Address(
        default_run if run is None else checked_id("the URL's run", run),
        checked_id("the URL's rollout id", rollout_id),
        int(attempt or 0),
        # An engine answers a trailing slash with a redirect to its own path, where nothing would be captured.
        rest.rstrip("/") or "/",
        side is not None,
    )
