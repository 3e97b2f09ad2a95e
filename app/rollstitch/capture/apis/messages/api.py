from typing import Any

import orjson

from rollstitch.capture.address import Address
from rollstitch.capture.apis.history import History
from rollstitch.capture.apis.messages.errors import worded
from rollstitch.capture.apis.messages.request import chat_of
from rollstitch.capture.apis.messages.writer import MessageWriter
from rollstitch.capture.apis.translation.api import Translation
from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.fields import Json
from rollstitch.errors import RollstitchError


class Messages(Translation):
    worded = staticmethod(worded)

    async def request(self, asked: Json, address: Address, history: History) -> Json:
        chat = chat_of(asked, self._tools)
        self._writer = MessageWriter(asked)
        return chat

    @staticmethod
    def error(error: RollstitchError) -> tuple[int, Json]:
        failure = Failure.of_ours(error)
        # Claude Code answers a 400 by trying ever plainer forms of the request. No form would help these.
        if error.status in (409, 410) or error.code == "rollout_exhausted":
            failure = Failure(403, failure.message, failure.code)
        return worded(failure)


class MessagesCount(Messages):
    only_counts = True

    def reply(self, reply: Any) -> bytes:
        return orjson.dumps(reply)
