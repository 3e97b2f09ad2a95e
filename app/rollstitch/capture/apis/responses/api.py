from collections import Counter
from typing import Any

import orjson

from rollstitch.capture.address import Address
from rollstitch.capture.apis.history import History, StoredResponses
from rollstitch.capture.apis.responses.errors import worded
from rollstitch.capture.apis.responses.ids import item_id, response_id_in
from rollstitch.capture.apis.responses.request import ItemReader, chat_of
from rollstitch.capture.apis.responses.writer import ResponseWriter
from rollstitch.capture.apis.translation.api import Translation
from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.apis.translation.refusals import read_field, string
from rollstitch.capture.engines.reply import Choice
from rollstitch.capture.fields import Json
from rollstitch.errors import Invalid, shown

_REPLY_ITEMS = ("reasoning", "function_call", "custom_tool_call", "tool_search_call")


class Responses(Translation):
    worded = staticmethod(worded)

    async def request(self, asked: Json, address: Address, history: History) -> Json:
        previous_id, given = asked.get("previous_response_id") or None, asked.get("input") or []
        read_field("previous_response_id", previous_id, string)
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        elif not isinstance(given, list):
            raise Invalid("invalid_request", f"input is {shown(given)}; send a string or a list")
        is_stored = asked.get("store") is not False and not self.only_counts
        looks_back = previous_id or any(map(_is_reference, given)) or (is_stored and any(map(_is_reply, given)))
        stored = await history.index(address) if looks_back else StoredResponses()
        items = _resolved(given, stored)
        reader = ItemReader(self._tools)
        chat = chat_of(asked, stored.through(previous_id) if previous_id else [], items, reader)
        self._input = stored.input_of(previous_id, items) if is_stored else None
        self._writer, self._is_stream = ResponseWriter(asked, self._tools), bool(chat.get("stream"))
        self._last_said = reader.last_said
        return chat

    def as_asked(self, chat: Json) -> Json:
        *earlier, last = chat["messages"]
        return chat | {"messages": [*earlier, last | {"content": self._last_said}]} if last["role"] == "user" else chat

    def mark(self, captures: list[Json], choices: list[Choice]) -> None:
        super().mark(captures, choices)
        if response_id := captures[0].get("response_id"):
            earlier: Counter[str] = Counter()
            for item in captures[0]["output_items"]:  # they get the ids that the agent sees
                item["id"] = item_id(response_id, item["type"], earlier[item["type"]])
                earlier[item["type"]] += 1
            if self._input is not None:
                self._input.put_on(captures[0])

    def engine_error(self, status: int, body: bytes) -> tuple[int, Json] | bytes:
        failure = Failure.of_engine(status, body)
        # Only in a stream does Codex know an overflow, and shorten a history that is too long to compact.
        return self._writer.end(failure) if failure.is_overflow and self._is_stream else worded(failure)


class ResponsesCount(Responses):
    only_counts = True

    def reply(self, reply: Any) -> bytes:
        return orjson.dumps({"object": "response.input_tokens"} | reply)


def _is_reference(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item and "id" in item)


def _is_reply(item: object) -> bool:
    """What comes before one was an earlier call's input."""
    return isinstance(item, dict) and (item.get("role") == "assistant" or item.get("type") in _REPLY_ITEMS)


def _resolved(given: list[Any], stored: StoredResponses) -> list[Json]:
    """With the item itself for each reference."""
    items = []
    for at, item in enumerate(given):
        if _is_reference(item):
            items += _referred_to(item.get("id"), at, stored)
        else:
            items.append(item)
    return items


def _referred_to(reference: object, at: int, stored: StoredResponses) -> list[Json]:
    response_id = response_id_in(reference)
    if response_id and (output := stored.output_of(response_id)):
        found = [item for item in output if item.get("id") == reference]
        # A stream gives late reasoning as a second item. The capture has it all in the first.
        if found or reference == item_id(response_id, "reasoning", 1):
            return found
    detail = f"input[{at}] refers to {shown(reference)}, which is no output of a stored response of this rollout"
    raise Invalid("item_not_found", f"{detail}; send the item itself")
