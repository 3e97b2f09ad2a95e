from collections import Counter
from typing import Any

import orjson

from rollstitch.capture.address import Address
from rollstitch.capture.apis.history import History, Input
from rollstitch.capture.apis.responses.errors import worded
from rollstitch.capture.apis.responses.ids import item_id, response_id_in
from rollstitch.capture.apis.responses.request import chat_of
from rollstitch.capture.apis.responses.writer import ResponseWriter
from rollstitch.capture.apis.translation.api import Translation
from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.apis.translation.refusals import read_field, string
from rollstitch.capture.engines.reply import Choice
from rollstitch.capture.fields import Json
from rollstitch.errors import Invalid, shown


class Responses(Translation):
    worded = staticmethod(worded)
    _input: Input | None = None  # if the call is stored

    async def request(self, asked: Json, address: Address, history: History) -> Json:
        self._address, self._history = address, history
        previous_id, given = asked.get("previous_response_id") or None, asked.get("input") or []
        read_field("previous_response_id", previous_id, string)
        items = [{"role": "user", "content": given}] if isinstance(given, str) else await self._resolved(given)
        earlier = await history.through(address, previous_id) if previous_id else []
        chat = chat_of(asked, earlier, items, self._tools)
        if asked.get("store") is not False and not self.only_counts:
            self._input = await history.input_of(address, previous_id, items)
        self._writer, self._is_stream = ResponseWriter(asked, self._tools), bool(chat.get("stream"))
        return chat

    def mark(self, captures: list[Json], choices: list[Choice]) -> None:
        super().mark(captures, choices)
        if response_id := captures[0].get("response_id"):
            earlier: Counter[str] = Counter()
            for item in captures[0]["output_items"]:  # they get the ids that the agent sees
                item["id"] = item_id(response_id, item["type"], earlier[item["type"]])
                earlier[item["type"]] += 1
            if self._input is not None:
                self._history.keep(self._address, captures[0], self._input)

    def engine_error(self, status: int, body: bytes, is_overflow: bool) -> tuple[int, Json] | bytes:
        failure = Failure.of_engine(status, body)
        # Only in a stream does Codex know an overflow, and shorten a history that is too long to compact.
        return self._writer.end(failure) if failure.is_overflow and self._is_stream else worded(failure)

    async def _resolved(self, given: Any) -> list[Json]:
        """With the item itself for each reference."""
        if not isinstance(given, list):
            raise Invalid("invalid_request", f"input is {shown(given)}; send a string or a list")
        items = []
        for at, item in enumerate(given):
            if isinstance(item, dict) and item.get("type") in ("item_reference", None) and "role" not in item:
                items += await self._referred_to(item.get("id"), at)
            else:
                items.append(item)
        return items

    async def _referred_to(self, reference: object, at: int) -> list[Json]:
        response_id = response_id_in(reference)
        if response_id and (output := await self._history.output_of(self._address, response_id)):
            found = [item for item in output if item.get("id") == reference]
            # A stream gives late reasoning as a second item. The capture has it all in the first.
            if found or reference == item_id(response_id, "reasoning", 1):
                return found
        detail = f"input[{at}] refers to {shown(reference)}, which is no output of a stored response of this rollout"
        raise Invalid("item_not_found", f"{detail}; send the item itself")


class ResponsesCount(Responses):
    only_counts = True

    def reply(self, reply: Any) -> bytes:
        return orjson.dumps({"object": "response.input_tokens"} | reply)
