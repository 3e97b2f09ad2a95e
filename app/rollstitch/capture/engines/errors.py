"""The ways in which an engine gives no capture."""

from rollstitch.errors import BadGateway, Invalid, RollstitchError

# What is raised in reading JSON that has not the shape that an engine or an agent gives it.
MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, EOFError, RecursionError)


class Misconfigured(BadGateway):
    """No call can be captured until a setting changes, so the agent is told not to retry."""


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
