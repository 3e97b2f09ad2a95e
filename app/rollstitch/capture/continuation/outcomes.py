"""What became of a chat call's prompt. Each captured call has one outcome, on its capture and in a counter."""

from enum import StrEnum

from prometheus_client import Counter


class Outcome(StrEnum):
    UNCHANGED = "unchanged"
    SPLICED = "spliced"
    # The rest are the causes of a plain rendering.
    FIRST_TURN = "first_turn"
    SIDE_CALL = "side_call"
    UNSUPPORTED_REQUEST = "unsupported_request"
    MEDIA = "media"
    HISTORY_UNREADABLE = "history_unreadable"
    NO_MATCH = "no_match"
    AMBIGUOUS = "ambiguous"
    RENDER_FAILED = "render_failed"
    RENDERING_CHANGED = "rendering_changed"
    JOINT_UNPROVED = "joint_unproved"
    UNKNOWN_ENDING = "unknown_ending"
    CONTEXT_LIMIT = "context_limit"
    IDS_IGNORED = "ids_ignored"


class NotContinued(Exception):
    def __init__(self, cause: Outcome) -> None:
        self.cause = cause


# In the default registry, which is the one that vLLM's own /metrics shows.
CALLS = Counter("rollstitch_continuation_calls", "Captured chat calls, by what became of their prompt.", ["outcome"])
