"""Engines read a request leniently: ``"0.7"`` is a number to them, and ``"false"`` is false."""

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

_FIELDS = {
    float: "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty",
    int: "n top_k max_tokens max_completion_tokens max_new_tokens min_tokens min_new_tokens beam_width "
    "truncate_prompt_tokens routed_experts_prompt_start routed_experts_start_len max_thinking_tokens",
    bool: "stream echo include_reasoning parallel_tool_calls use_beam_search watermarking add_generation_prompt "
    "continue_final_message return_prompt_text",
}
_TYPES: dict[str, type] = {name: kind for kind, names in _FIELDS.items() for name in names.split()}
_ADAPTERS: dict[type, TypeAdapter[Any]] = {kind: TypeAdapter(kind) for kind in _FIELDS}


def coerced(request: Any) -> Any:
    """A copy with the values that the engine makes of the fields read here. What it would refuse stays as it is."""
    if not isinstance(request, dict):
        return request
    fields = dict(request)
    for name, value in request.items():
        if name == "sampling_params":  # a batch of SGLang's may have them for each prompt
            fields[name] = list(map(coerced, value)) if isinstance(value, list) else coerced(value)
        elif name in ("token_ids", "input_ids"):
            if isinstance(value, list) and value and isinstance(value[0], str | float):
                fields[name] = [_as(int, each) for each in value]
        elif name in _TYPES:
            fields[name] = _as(_TYPES[name], value)
    return fields


def _as(kind: type, value: Any) -> Any:
    if value is not None and type(value) is not kind:
        with suppress(ValidationError):
            return _ADAPTERS[kind].validate_python(value)
    return value
