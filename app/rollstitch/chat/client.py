"""The client's chat calls. Their options are the fields of the requests under ``/v1/chat``."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import aclosing
from typing import Any

import msgpack

from rollstitch.chat.requests import Example, Examples, Prefix, RolloutExample, RolloutExamples, RolloutReport
from rollstitch.client.connection import Connection
from rollstitch.errors import Unavailable
from rollstitch.records.replies import read_reply
from rollstitch.wire import encoding


class Calls:
    connection: Connection

    async def chat_examples(self, /, conversations: Iterable[Mapping[str, Any]], **rendering: Any) -> list[Example]:
        body = rendering | {"conversations": list(conversations)}
        return read_reply(Examples, await self.connection.call("POST", "/v1/chat/examples", body)).examples

    async def chat_prefix(self, /, conversation: Mapping[str, Any], **rendering: Any) -> Prefix:
        """The prompt for the next turn. With ``token_ids=True``, also in the server's tokenizer's ids."""
        body = rendering | {"conversation": conversation}
        return read_reply(Prefix, await self.connection.call("POST", "/v1/chat/prefix", body))

    async def rollout_examples(
        self, /, each: Callable[[RolloutExample], object] | None = None, **request: Any
    ) -> RolloutExamples:
        """With ``each``, the examples go to it as they arrive and are not kept."""
        kept: list[RolloutExample] = []
        take = each or kept.append
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        async with aclosing(self.connection.stream("/v1/chat/rollout-examples", encoding.pack(request))) as pieces:
            async for piece in pieces:
                unpacker.feed(piece)
                for value in unpacker:
                    if "report" in value:
                        return RolloutExamples(kept, read_reply(RolloutReport, value["report"]))
                    take(read_reply(RolloutExample, value))
        raise Unavailable("unreachable", "the examples broke off before their report; ask again")
