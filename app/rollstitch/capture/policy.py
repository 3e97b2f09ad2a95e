"""Puts a run's settings on a request. The trainer decides how the policy samples, not the agent."""

from collections.abc import Iterator
from typing import Any

from rollstitch.capture.engines.sampling import LIMITS, max_tokens_in
from rollstitch.capture.fields import Json, omitting
from rollstitch.records.settings import Policy, SideCalls


def is_side_call(request: Json, rule: SideCalls | None) -> bool:
    """Earlier messages are not searched, as a task's history may quote anything."""
    if not rule:
        return False
    if request.get("model") in rule.get("models", ()):
        return True
    needles, messages = rule.get("text_contains"), request.get("messages")
    if not (needles and isinstance(messages, list)):
        return False
    return any(needle in text for text in _searched_texts(messages) for needle in needles)


def _searched_texts(messages: list[Any]) -> Iterator[str]:
    system: list[Json] = []
    others: list[Json] = []
    for message in messages:
        if isinstance(message, dict):
            (system if message.get("role") in ("system", "developer") else others).append(message)
    for message in system + others[-1:]:
        content = message.get("content")
        for part in content if isinstance(content, list) else [content]:
            if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
                yield text


def sampled_by(policy: Policy, parameters: Any, limit_name: str) -> Any:
    """A request's sampling parameters, or a batch's list of them. ``limit_name`` is the path's for ``max_tokens``."""
    if isinstance(parameters, list):
        return [sampled_by(policy, each, limit_name) for each in parameters]
    if not isinstance(parameters, dict):  # the engine has the better words for that
        return parameters
    parameters = parameters | omitting(dict(policy), "max_tokens")
    if policy.get("top_k") == 0:
        parameters["top_k"] = -1  # SGLang refuses 0
    if (ceiling := policy.get("max_tokens")) and (max_tokens_in(parameters) or ceiling) >= ceiling:
        return omitting(parameters, *LIMITS) | {limit_name: ceiling}
    return parameters
