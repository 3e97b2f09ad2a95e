"""A rollout's stored responses, for ``previous_response_id``. They are kept on its captures.

A capture has its reply in ``output_items``. The first of them also gets the call's input, less what an earlier call
had. Unlike metadata, they are no part of the public record, and are freed with the tokens.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass, field

import orjson
from xxhash import xxh3_128

from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.following import Follower
from rollstitch.errors import Invalid, shown
from rollstitch.records.capture import Capture, Event

CACHED_BYTES = 128 * 2**20
_KEY = "stored_input"
_ENTRY_BYTES = 1024  # beside its text


@dataclass(frozen=True, slots=True)
class Input:
    """A call's items as JSON, with the list left open so that a longer one starts with the same text."""

    digest: str  # of the previous response's id and all of the text
    size: int  # of all of the text, in bytes
    previous_response_id: str | None
    base: str | None  # the digest of an earlier input with which this one starts
    rest: str  # the text after the base's

    def put_on(self, capture: Json) -> None:
        capture["output_items"][0][_KEY] = asdict(self)


@dataclass(slots=True)
class StoredResponses:
    size: int = _ENTRY_BYTES
    _inputs: dict[str, Input] = field(default_factory=dict)  # by digest
    _responses: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # its input's digest, and its output

    def add(self, record: Capture | Event) -> None:
        if isinstance(record, Capture) and record.response_id and record.output_items:
            first, *others = record.output_items
            with suppress(KeyError, TypeError):  # it was not stored, or not by this layer
                given, output = Input(**first[_KEY]), orjson.dumps([omitting(first, _KEY), *others])
                self._inputs.setdefault(given.digest, given)
                self._responses.setdefault(record.response_id, (given.digest, output))
                self.size += len(given.rest) + len(output) + _ENTRY_BYTES

    def through(self, last_id: str) -> list[Json]:
        """The items of the conversation, up to the end of that response."""
        lists: list[str | bytes] = []  # newest first
        inputs = dict(self._inputs)  # each is taken once, as a pushed capture could make a cycle
        response_id: str | None = last_id
        try:
            while response_id is not None:
                digest, output = self._responses[response_id]
                chain = [inputs.pop(digest)]
                while (base := chain[-1].base) is not None:
                    chain.append(inputs.pop(base))
                lists += [output, "".join([each.rest for each in reversed(chain)]) + "]"]
                response_id = chain[0].previous_response_id
        except KeyError:
            detail = f"previous_response_id {shown(last_id)} is no stored response of this rollout"
            cure = "leave store on, or send the whole history as input"
            raise Invalid("previous_response_not_found", f"{detail}; {cure}") from None
        return [item for text in reversed(lists) for item in orjson.loads(text)]

    def output_of(self, response_id: str) -> list[Json]:
        """Empty if there is no such response."""
        return list(orjson.loads(self._responses[response_id][1])) if response_id in self._responses else []

    def input_of(self, previous_response_id: str | None, items: list[Json]) -> Input:
        """As it is to be stored, on the longest base."""
        try:
            text = memoryview(orjson.dumps(items))[:-1]
        except orjson.JSONEncodeError as error:
            raise Invalid("malformed_body", f"input cannot be stored ({error}); nest it less deeply") from None
        running, at, base, base_size = xxh3_128(orjson.dumps(previous_response_id)), 0, None, 0
        for size in sorted({each.size for each in self._inputs.values() if each.size < len(text)}):
            running.update(text[at:size])
            at = size
            if running.hexdigest() in self._inputs:
                base, base_size = running.hexdigest(), size
        running.update(text[at:])
        return Input(running.hexdigest(), len(text), previous_response_id, base, str(text[base_size:], "utf-8"))


History = Follower[StoredResponses]
