"""A chat's fingerprint: one digest, chained over what decides its rendering and then over each message.

A reply counts by its text and by which tool calls it made, as agents rewrite the rest. Every other difference gives
another fingerprint.
"""

import json
import re
from collections.abc import Callable

import orjson
import xxhash

from rollstitch.capture.deferred import is_deferred, undefined_tools
from rollstitch.capture.engines.message import Message
from rollstitch.capture.fields import Json, stated

VERSION = 1002  # NeMo Gym counts its own from 1, and skips a capture of any other

_RENDERED = (
    "model",
    "lora_path",
    "tools",
    "documents",
    "chat_template",
    "chat_template_kwargs",
    "reasoning_effort",
    "add_special_tokens",
    "mm_processor_kwargs",
    "media_io_kwargs",
)
# Agents change these from turn to turn, and few templates show them. So the engine is asked whether a change shows.
STEERING = ("tool_choice", "parallel_tool_calls", "response_format")
_NUMBERED = re.compile(r"(?:^|[\W_]|call)\d{1,6}$")  # an id such as call_0, which any other reply may have too


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def steering_of(request: Json) -> str:
    return orjson.dumps({name: request[name] for name in STEERING if request.get(name) is not None}).decode()


def deferred_digest(request: Json, until: int | None = None) -> str | None:
    """Of the deferred tools that its messages before ``until`` do not define. The fingerprint leaves these out."""
    tools = undefined_tools(request, request["messages"][:until])
    return digest(orjson.dumps(tools)) if tools else None


def reasoning_digest(reply: Message) -> str | None:
    return digest("".join(reply.reasoning).encode()) if reply.reasoning else None


def calls_digest(reply: Message) -> str | None:
    """Of its tool calls' names and arguments."""
    calls = [(call.name, _arguments("".join(call.arguments))) for call in reply.tool_calls]
    return digest(orjson.dumps(calls)) if calls else None


def words_of(message: Json) -> Message:
    """Of an assistant's message."""
    content = message.get("content")
    words = Message()
    words.add(message | {"content": None})
    for part in content if isinstance(content, list) else [{"type": "text", "text": content or ""}]:
        words.text.append(part["text"] if part["type"] == "text" else orjson.dumps(part).decode())
    return words


def after_reply(before: str, reply: Message, name: str | None = None) -> str:
    """``name`` is the message's, which no engine gives a reply."""
    text = "".join(reply.text)
    return _chained(before, ["" if text.isspace() else text, _which_calls(reply), name or None])


def fingerprints(request: Json, what_was_written: Callable[[str, Message], object]) -> list[str]:
    """One for the chat before each message, and one for all of it.

    ``what_was_written`` takes a reply with its fingerprint, and tells it from the other replies that have that one.
    """
    rendered = request | {"tools": [tool for tool in request.get("tools") or () if not is_deferred(tool)]}
    # Not sorted: a template writes a tool's keys in the order given.
    chain = [
        digest(orjson.dumps([None if rendered.get(name) in ([], {}) else rendered.get(name) for name in _RENDERED]))
    ]
    for message in request["messages"]:
        if message["role"] == "assistant":
            words = words_of(message)
            said = after_reply(chain[-1], words, message.get("name"))
            chain.append(_chained(said, what_was_written(said, words)))
        else:
            chain.append(_chained(chain[-1], _as_rendered(message)))
    return chain


def _chained(before: str, value: object) -> str:
    return digest(orjson.dumps([before, value], option=orjson.OPT_SORT_KEYS))


def _as_rendered(message: Json) -> Json:
    """Agents move a cache mark from turn to turn, and wrap a text in a part to hold it."""
    kept = stated(message, "cache_control")
    if isinstance(content := kept.get("content"), list):
        parts = [stated(part, "cache_control") if isinstance(part, dict) else part for part in content]
        is_one_text = len(parts) == 1 and isinstance(parts[0], dict) and parts[0].keys() == {"type", "text"}
        kept["content"] = parts[0]["text"] if is_one_text else parts
    return kept


def _which_calls(reply: Message) -> object:
    """An id stands for its call. A numbered one needs the tool's name, and one that is missing or shared needs all."""
    ids = [call.id for call in reply.tool_calls if call.id]
    if len(set(ids)) < len(reply.tool_calls):
        return [ids, calls_digest(reply)]
    return [(call.id, _NUMBERED.search(call.id or "") and call.name) for call in reply.tool_calls]


def _arguments(text: str) -> str:
    try:
        # Not orjson, which rounds integers beyond 64 bits.
        return json.dumps(json.loads(text or "{}", parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return text


def _number(text: str) -> float:
    """JavaScript writes 1.0 back as 1."""
    return int(value) if (value := float(text)).is_integer() else value
