"""A whole chat or text completion as the chunks of a stream, which OpenAI's SDK adds up to the same reply."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]
_IDENTITY = ("id", "created", "model", "service_tier", "system_fingerprint")


def chunks_of(reply: Json, with_usage: bool) -> Iterator[Json]:
    is_chat = any("message" in choice for choice in reply["choices"])
    frame = {name: reply[name] for name in _IDENTITY if reply.get(name) is not None}
    frame["object"] = "chat.completion.chunk" if is_chat else "text_completion"
    # Whatever else the reply holds, such as prompt ids, comes once.
    rest = _stated(reply, *frame, "choices", "usage")
    for choice in reply["choices"]:
        for part in _chat_parts(choice) if is_chat else [choice]:
            yield frame | rest | {"choices": [part]}
            rest = {}
    if with_usage:
        yield frame | {"choices": [], "usage": reply.get("usage")}


def _chat_parts(choice: Json) -> list[Json]:
    message, part = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
    words = _stated(message, "role", "tool_calls")
    if calls := message.get("tool_calls"):
        words["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    return [
        # The SDK would count the logprobs of a choice's first chunk twice.
        part | {"delta": {"role": message.get("role", "assistant")}},
        part | {"delta": words, "logprobs": choice.get("logprobs")},
        part | {"delta": {}} | _stated(choice, "message", "logprobs"),
    ]


def _stated(holder: Json, *left_out: str) -> Json:
    return {name: value for name, value in holder.items() if value is not None and name not in left_out}
