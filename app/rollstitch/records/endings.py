"""What the engines' finish reasons mean."""

from collections.abc import Mapping
from typing import Any, Literal

Ending = Literal["completed", "truncated", "aborted"]
AT_CEILING = "limit"  # of the cancel of a call that a rollout's ceiling turned away
CUT_SHORT: dict[str | None, Ending] = {
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", AT_CEILING, "repetition"), "truncated"),
    **dict.fromkeys(("abort", "aborted", "server_interrupted", "error", "content_filter"), "aborted"),
}


def ending_of_reply(finish_reason: str | None, generated: int, sampling: Mapping[str, Any] | None) -> Ending:
    if finish_reason in CUT_SHORT:
        return CUT_SHORT[finish_reason]
    # An engine says `tool_calls` even of a reply that ran out of tokens after them.
    ran_out = finish_reason != "stop" and sampling is not None and generated == sampling.get("max_tokens")
    return "truncated" if ran_out else "completed"
