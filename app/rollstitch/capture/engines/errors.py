"""The two ways in which a reply gives no capture."""

import re

from rollstitch.errors import Invalid, RollstitchError

_OUTGREW_CONTEXT = re.compile(
    r"model's (maximum )?context length|longer than the maximum model length|exceeds the maximum allowed length"
    r"|exceeds the available context size"
)


def finish_reason_of_error(message: str) -> str | None:
    """``length`` if an engine refuses a prompt in these words because it has outgrown the context."""
    return "length" if _OUTGREW_CONTEXT.search(message) else None


class EngineFailed(RollstitchError):
    """The engine reported an error, so the agent got no reply: the call is cancelled."""

    status = 502

    def __init__(self, detail: str) -> None:
        super().__init__("engine_failed", detail)
        self.args = (detail,)  # what pickle rebuilds it from


class Uncapturable(Invalid):
    """The agent got a reply whose exact tokens cannot be told: the call is lost."""

    def __init__(self, detail: str) -> None:
        super().__init__("uncapturable", detail)
        self.args = (detail,)
