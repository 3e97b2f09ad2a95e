"""A chat's fingerprint: one digest, chained over what decides its rendering and then over each message.

A reply counts by what any faithful echo of it keeps. Every other difference gives another fingerprint.
"""

import json
from collections.abc import Callable
from hashlib import blake2b

import orjson

from rollstitch.capture.engines.message import Message
from rollstitch.capture.fields import Json, stated

VERSION = 1001  # NeMo Gym counts its own from 1, and skips a capture of any other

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


def digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def steering_of(request: Json) -> str:
    return orjson.dumps({name: request[name] for name in STEERING if request.get(name) is not None}).decode()


def reasoning_digest(reply: Message) -> str | None:
    return digest("".join(reply.reasoning).encode()) if reply.reasoning else None


def words_of(message: Json) -> Message:
    """Of an assistant's message."""
    content = message.get("content")
    words = Message()
    words.add(message | {"content": None})
    for part in content if isinstance(content, list) else [{"type": "text", "text": content or ""}]:
        words.text.append(part["text"] if part["type"] == "text" else orjson.dumps(part).decode())
    return words


def after_reply(before: str, reply: Message) -> str:
    calls = [(call.id, call.name, _arguments("".join(call.arguments))) for call in reply.tool_calls]
    return _chained(before, ["".join(reply.text), calls])


def fingerprints(request: Json, was_reasoned: Callable[[str, str], bool]) -> list[str]:
    """One for the chat up to each message. ``was_reasoned`` says whether a fingerprint's call gave that reasoning."""
    # Not sorted: a template writes a tool's keys in the order given.
    latest = digest(orjson.dumps([None if request.get(name) in ([], {}) else request.get(name) for name in _RENDERED]))
    chain = []
    for message in request["messages"]:
        if message["role"] == "assistant":
            words = words_of(message)
            latest = after_reply(latest, words)
            if (reasoning := reasoning_digest(words)) and not was_reasoned(latest, reasoning):
                latest = _chained(latest, reasoning)
            if name := message.get("name"):
                latest = _chained(latest, {"name": name})
        else:
            latest = _chained(latest, stated(message))
        chain.append(latest)
    return chain


def _chained(before: str, value: object) -> str:
    return digest(orjson.dumps([before, value], option=orjson.OPT_SORT_KEYS))


def _arguments(text: str) -> str:
    try:
        # Not orjson, which rounds integers beyond 64 bits.
        return json.dumps(json.loads(text or "{}", parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return text


def _number(text: str) -> float:
    """JavaScript writes 1.0 back as 1."""
    return int(value) if (value := float(text)).is_integer() else value
