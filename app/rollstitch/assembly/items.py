"""Makes valid Responses items of whatever a sender stored: Responses items, chat messages or Anthropic blocks.

Items are rebuilt from their text, reasoning and tool calls. Any other travels inside a message, as ``unconverted``.
"""

from typing import Any

import orjson

Item = dict[str, Any]
_STATUSES = ("in_progress", "completed", "incomplete")
_CALL_INPUTS = {"function_call": "arguments", "custom_tool_call": "input"}
# Optional fields that are kept where they hold a string.
_KEPT = {"reasoning": ("encrypted_content",), "function_call": ("namespace",), "custom_tool_call": ("namespace",)}


def response_items(call_id: str, stored: list[Item], token_item: int | None, status: str) -> tuple[list[Item], int]:
    """A call's items, and the index of the one that carries its tokens."""
    items: list[Item] = []
    carrying = -1
    for index, item in enumerate(stored or [{"type": "message"}]):
        items += _converted(item)
        if token_item is None or index == token_item:
            carrying = len(items) - 1
    for index, item in enumerate(items):
        item["id"] = item.get("id") or f"{call_id}_{index}"
        if "call_id" in item:
            item["call_id"] = item["call_id"] or item["id"]
        if item.get("status") not in _STATUSES:
            item["status"] = status if index == len(items) - 1 else "completed"
    return items, carrying


def _converted(item: Item) -> list[Item]:
    kind = item.get("type", "message")
    if kind == "message":
        converted = _from_message(item)
    elif kind == "reasoning":
        converted = [_reasoning(_parts(item.get("summary"), "summary_text"), item.get("content"))]
    elif kind in ("function_call", "custom_tool_call"):
        converted = [_tool_call(kind, item.get("call_id"), item.get("name"), item.get(_CALL_INPUTS[kind]))]
    else:
        return [_message([], [item])]
    for same_kind in (result for result in converted if result["type"] == kind):
        same_kind |= {name: item[name] for name in ("id", "status", *_KEPT.get(kind, ())) if _string(item.get(name))}
    return converted


def _from_message(item: Item) -> list[Item]:
    content, unconverted = [], []
    thoughts = [text for name in ("reasoning_content", "reasoning") if (text := _string(item.get(name)))][:1]
    calls = [_chat_tool_call(call) for call in _listed(item.get("tool_calls"))]
    for part in _listed(item.get("content")):
        block = part if isinstance(part, dict) else {"type": "text", "text": part}
        kind = block.get("type")
        if kind in ("output_text", "text", None) and isinstance(block.get("text"), str):
            content.append({"type": "output_text", "text": block["text"], "annotations": []})
        elif kind == "refusal":
            content.append({"type": "refusal", "refusal": _text(block.get("refusal"))})
        elif kind == "thinking":
            thoughts.append(_text(block.get("thinking")))
        elif kind == "tool_use":
            calls.append(_tool_call("function_call", block.get("id"), block.get("name"), block.get("input")))
        else:
            unconverted.append(part)
    if refusal := _string(item.get("refusal")):
        content.append({"type": "refusal", "refusal": refusal})
    reasoning = [_reasoning([], thoughts)] if thoughts else []
    message = [_message(content, unconverted)] if content or unconverted or not calls else []
    return [*reasoning, *message, *calls]


def _message(content: list[Item], unconverted: list[Any]) -> Item:
    message = {"type": "message", "role": "assistant", "content": content}
    return message | {"unconverted": unconverted} if unconverted else message


def _reasoning(summary: list[Item], content: object) -> Item:
    parts = _parts(content, "reasoning_text")
    return {"type": "reasoning", "summary": summary} | ({"content": parts} if parts else {})


def _chat_tool_call(call: object) -> Item:
    if isinstance(call, dict) and isinstance(function := call.get("function", call), dict):
        return _tool_call("function_call", call.get("id"), function.get("name"), function.get("arguments"))
    return _message([], [call])


def _tool_call(kind: str, call_id: object, name: object, given: object) -> Item:
    return {"type": kind, "call_id": _text(call_id), "name": _text(name), _CALL_INPUTS[kind]: _text(given)}


def _parts(parts: object, kind: str) -> list[Item]:
    return [
        {"type": kind, "text": _text(part.get("text") if isinstance(part, dict) else part)} for part in _listed(parts)
    ]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _string(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else orjson.dumps(value).decode()
