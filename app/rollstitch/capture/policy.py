"""Puts a run's settings on a request. The trainer decides how the policy samples, not the agent."""

from collections.abc import Iterator
from typing import Any

from rollstitch.capture.engines.sampling import LIMITS
from rollstitch.capture.fields import Json, omitting, texts_of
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
    # A tool's result is not the agent's own words.
    for message in system + [last for last in others[-1:] if last.get("role") not in ("tool", "function")]:
        yield from texts_of(message)


def sampled_by(policy: Policy, parameters: Any, limit_names: tuple[str, ...]) -> Any:
    """A request's sampling parameters, or a batch's list of them."""
    if isinstance(parameters, list):
        return [sampled_by(policy, each, limit_names) for each in parameters]
    if not isinstance(parameters, dict):  # the engine has the better words for that
        return parameters
    # With an agent's own seed, a group's rollouts would all be the same.
    parameters = omitting(parameters, "seed", "sampling_seed") | omitting(dict(policy), "max_tokens")
    if policy.get("top_k") == 0:
        parameters["top_k"] = -1  # SGLang refuses 0
    if (ceiling := policy.get("max_tokens")) is None:
        return parameters
    limit = next((parameters[name] for name in limit_names if parameters.get(name) is not None), ceiling)
    return omitting(parameters, *LIMITS) | {limit_names[-1]: min(limit, ceiling) if isinstance(limit, int) else limit}
