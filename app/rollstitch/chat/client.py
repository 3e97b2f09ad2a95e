"""The client's chat calls. Their options are the fields of the requests under ``/v1/chat``."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import httpx
import msgpack

from rollstitch.chat.requests import Example, Examples, Prefix, RolloutExample, RolloutExamples, RolloutReport
from rollstitch.client.connection import Connection
from rollstitch.errors import Unavailable
from rollstitch.records.replies import read_reply
from rollstitch.wire import encoding


class ChatCalls:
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
        response = await self.connection.send(
            "POST", "/v1/chat/rollout-examples", encoding.pack(request), is_streamed=True
        )
        unpacker = msgpack.Unpacker(max_buffer_size=0)
        broken = Unavailable("unreachable", "the examples broke off before their report; ask again")
        try:
            async for data in response.aiter_bytes():
                unpacker.feed(data)
                for value in unpacker:
                    if "report" in value:
                        return RolloutExamples(kept, read_reply(RolloutReport, value["report"]))
                    take(read_reply(RolloutExample, value))
        except httpx.TransportError as cause:
            raise broken from cause
        finally:
            await response.aclose()
        raise broken
