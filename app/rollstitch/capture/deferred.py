"""Tools with ``defer_loading``. A continued prompt's start lacks one that is found later, so a message defines it."""

import re

import orjson

from rollstitch.capture.fields import Json, omitting, texts_of

FLAGS = ("strict", "defer_loading")
_OPENING = "This tool is now available: "
_DEFINITION = re.compile(_OPENING + ".*")


def is_deferred(tool: Json) -> bool:
    return bool(tool.get("function", tool).get("defer_loading") or tool.get("defer_loading"))


def definition_of(function: Json) -> str:
    return _OPENING + orjson.dumps(omitting(function, *FLAGS)).decode()


def undefined_tools(request: Json, messages: list[Json]) -> list[Json]:
    """Its deferred tools that none of these messages defines. Only the prompt's start can show them."""
    if not (deferred := list(filter(is_deferred, request.get("tools") or ()))):
        return []
    defined = {found for message in messages for text in texts_of(message) for found in _DEFINITION.findall(text)}
    return [tool for tool in deferred if definition_of(tool.get("function", tool)) not in defined]
