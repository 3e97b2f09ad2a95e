"""The stored responses of each rollout, for ``previous_response_id``. This is only a cache of the service's captures.

A capture has its reply in ``output_items``. The first of them also gets the call's input, less what an earlier call
had. Unlike metadata, they are no part of the public record, and are freed with the tokens.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import pairwise

import orjson
from cachetools import LRUCache
from xxhash import xxh3_128

from rollstitch.capture.address import Address
from rollstitch.capture.engines.errors import Misconfigured
from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.recorder import cannot_record
from rollstitch.client.asynchronous import AsyncClient
from rollstitch.errors import Invalid, RollstitchError, Unavailable, shown
from rollstitch.records.capture import Capture

log = logging.getLogger(__name__)

KEY = "stored_input"
_REPLY_ITEMS = ("reasoning", "function_call", "custom_tool_call", "tool_search_call")
_CACHED_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024  # beside its text


@dataclass(frozen=True, slots=True)
class Input:
    """A call's items as JSON, with the list left open so that a longer one starts with the same text."""

    digest: str  # of the previous response's id and all of the text
    size: int  # of all of the text, in bytes
    count: int  # of the items
    previous_response_id: str | None
    base: str | None  # the digest of an earlier input with which this one starts
    rest: str  # the text after the base's


@dataclass(slots=True)
class _Rollout:
    inputs: dict[str, Input] = field(default_factory=dict)  # by digest
    responses: dict[str, tuple[str, bytes]] = field(default_factory=dict)  # its input's digest, and its output
    size: int = _ENTRY_BYTES
    cursor: str | None = None
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)

    def add(self, response_id: str, given: Input, output: list[Json]) -> None:
        if given.digest not in self.inputs:
            self.inputs[given.digest] = given
            self.size += len(given.rest)
        if response_id not in self.responses:
            self.responses[response_id] = given.digest, (text := orjson.dumps(output))
            self.size += len(text) + _ENTRY_BYTES

    def through(self, response_id: str | None) -> list[Json]:
        """Raises `KeyError` if any link is missing."""
        lists: list[str | bytes] = []  # newest first
        inputs = dict(self.inputs)  # each is taken once, as a pushed capture could make a cycle
        while response_id is not None:
            digest, output = self.responses[response_id]
            chain = [inputs.pop(digest)]
            while (base := chain[-1].base) is not None:
                chain.append(inputs.pop(base))
            lists += [output, "".join([each.rest for each in reversed(chain)]) + "]"]
            response_id = chain[0].previous_response_id
        return [item for text in reversed(lists) for item in orjson.loads(text)]

    def input_of(self, previous_response_id: str | None, items: list[Json], text: memoryview) -> tuple[Input, int]:
        """On the longest base, and the number of items in that."""
        running, at, base = xxh3_128(orjson.dumps(previous_response_id)), 0, None
        for size in sorted({each.size for each in self.inputs.values() if each.size < len(text)}):
            running.update(text[at:size])
            at, earlier = size, self.inputs.get(running.hexdigest())
            # Without a reply after it, it may be from a deleted rollout of this id, which the store no longer has.
            if earlier and any(map(_is_reply, items[earlier.count : earlier.count + 1])):
                base = earlier
        running.update(text[at:])
        digest, size, known = (base.digest, base.size, base.count) if base else (None, 0, 0)
        return Input(
            running.hexdigest(), len(text), len(items), previous_response_id, digest, str(text[size:], "utf-8")
        ), known


class History:
    def __init__(self, client_of: Callable[[str], AsyncClient]) -> None:
        self._client_of = client_of  # a run
        self._rollouts: LRUCache[tuple[str, str, int], _Rollout] = LRUCache(
            _CACHED_BYTES, getsizeof=lambda rollout: min(rollout.size, _CACHED_BYTES)
        )

    async def through(self, address: Address, response_id: str) -> list[Json]:
        """The items of the conversation, up to the end of that response."""
        rollout = self._rollout(address)
        with suppress(KeyError):
            return rollout.through(response_id)
        await self._catch_up(address, rollout)
        with suppress(KeyError):
            return rollout.through(response_id)
        detail = f"previous_response_id {shown(response_id)} is no stored response of this rollout"
        raise Invalid("previous_response_not_found", f"{detail}; leave store on, or send the whole history as input")

    async def output_of(self, address: Address, response_id: str) -> list[Json]:
        """Empty if there is no such response."""
        rollout = self._rollout(address)
        if response_id not in rollout.responses:
            await self._catch_up(address, rollout)
        return list(orjson.loads(rollout.responses[response_id][1])) if response_id in rollout.responses else []

    async def input_of(self, address: Address, previous_response_id: str | None, items: list[Json]) -> Input:
        """As it is to be stored."""
        try:
            text = memoryview(orjson.dumps(items))[:-1]
        except orjson.JSONEncodeError as error:
            raise Invalid("malformed_body", f"input cannot be stored ({error}); nest it less deeply") from None
        rollout = self._rollout(address)
        given, known = rollout.input_of(previous_response_id, items, text)
        # What comes before a reply was the input of a call, which another replica may have served.
        if any(_is_reply(item) and not _is_reply(before) for before, item in pairwise(items[known:])):
            with suppress(Misconfigured):  # with a token that cannot read, more is stored
                await self._catch_up(address, rollout)
            given, _ = rollout.input_of(previous_response_id, items, text)
        return given

    def keep(self, address: Address, capture: Json, given: Input) -> None:
        rollout, output = self._rollout(address), capture["output_items"]
        rollout.add(capture["response_id"], given, output)
        output[0][KEY] = asdict(given)
        self._rollouts[_key(address)] = rollout  # for its new size

    def _rollout(self, address: Address) -> _Rollout:
        return self._rollouts.get(_key(address)) or self._rollouts.setdefault(_key(address), _Rollout())

    async def _catch_up(self, address: Address, rollout: _Rollout) -> None:
        async with rollout.reading:
            try:
                client = self._client_of(address.run)
                page = await client.captures(address.rollout_id, after=rollout.cursor, prompts="as_sent")
            except RollstitchError as error:
                if error.code in ("rollout_not_found", "rollout_retired"):
                    return
                log.warning("%s/%s cannot be read: %a", address.run, address.rollout_id, str(error))
                if isinstance(error, Unavailable):
                    raise cannot_record() from None
                raise Misconfigured(error.code, "the service refused a read; check the middleware's token") from None
            for record in page.records:
                if isinstance(record, Capture) and record.attempt == address.attempt and record.response_id:
                    first, *others = record.output_items or [{}]
                    with suppress(KeyError, TypeError):  # it was not stored, or not by this layer
                        rollout.add(record.response_id, Input(**first[KEY]), [omitting(first, KEY), *others])
            rollout.cursor = page.cursor
        self._rollouts[_key(address)] = rollout


def _key(address: Address) -> tuple[str, str, int]:
    return address.run, address.rollout_id, address.attempt


def _is_reply(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in _REPLY_ITEMS
