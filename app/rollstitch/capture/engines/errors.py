"""The two ways in which a reply gives no capture."""

from rollstitch.records.errors import Invalid, RollstitchError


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
