"""From an engine's sampling parameters to a capture's ``temperature`` and ``sampling``. What is unstated stays out."""

from collections.abc import Iterable

from rollstitch.capture.fields import Json
from rollstitch.records.sampling import NO_PENALTY, NO_TRUNCATION
from rollstitch.wire.arrays import LARGEST_ID

SETTINGS = ("temperature", *NO_TRUNCATION, *NO_PENALTY)
MODEL_SETTINGS = {*NO_TRUNCATION, "repetition_penalty"}  # those of `Sampling` that a generation config sets
CHAT_LIMITS = ("max_completion_tokens", "max_tokens")
LIMITS = (*CHAT_LIMITS, "max_new_tokens")
_CAUSES = ("shaped_by", "forced_by")


def sampling_in(parameters: Json, shaped_by: Iterable[str], forced_by: Iterable[str]) -> Json:
    """The fields of `Sampling`, and the temperature."""
    stated = {name: parameters[name] for name in SETTINGS if parameters.get(name) is not None}
    if not 0 <= stated.get("top_k", 0) <= LARGEST_ID:
        stated["top_k"] = 0
    if (limit := max_tokens_in(parameters)) is not None:
        stated["max_tokens"] = limit
    return stated | {"shaped_by": list(shaped_by), "forced_by": list(forced_by)}


def max_tokens_in(parameters: Json) -> int | None:
    names = CHAT_LIMITS if "messages" in parameters else LIMITS
    limit = next((parameters[name] for name in names if parameters.get(name) is not None), None)
    return limit if isinstance(limit, int) and 0 <= limit <= LARGEST_ID else None


def those_set(parameters: Json, *names: str) -> list[str]:
    return [name for name in names if parameters.get(name)]


def merged(given: Json, read: Json) -> Json:
    """What was read outranks what a sender knows of the server's defaults, and the causes of both count."""
    causes = {name: list(dict.fromkeys([*given.get(name, ()), *read[name]])) for name in _CAUSES}
    return {name: value for name, value in (given | read | causes).items() if value != []}
