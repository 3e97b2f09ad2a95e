"""Requests, replies and records are plain JSON objects here, in which a null says nothing."""

from typing import Any

Json = dict[str, Any]


def stated(holder: Json, *left_out: str) -> Json:
    return {name: value for name, value in holder.items() if value is not None and name not in left_out}


def omitting(holder: Json, *left_out: str) -> Json:
    return {name: value for name, value in holder.items() if name not in left_out}


def texts_of(message: Json) -> list[str]:
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]
