"""Why a call has no reply, in no API's words yet."""

import re
from dataclasses import dataclass
from typing import Self

import orjson

from rollstitch.capture.apis.api import Api
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.sglang.reply import SglangReply
from rollstitch.capture.engines.vllm.reply import VllmReply
from rollstitch.errors import RollstitchError

_OVERFLOW_PHRASES = {*VllmReply.overflow_phrases, *SglangReply.overflow_phrases}
_CONTEXT = re.compile(r"(?:context|model|allowed) length (?:is |of |\()(\d{1,12})")
_LENGTH = re.compile(r"(?:\(length |[Ii]nput (?:length )?\(|total of |contains (?:at least )?)(\d{1,12})\b(?! char)")
_LONGEST_MESSAGE = 2000


@dataclass(frozen=True, slots=True)
class Failure:
    status: int
    message: str
    code: str | None = None

    @classmethod
    def of_ours(cls, error: RollstitchError) -> Self:
        status, body = Api.error(error)
        return cls(status, body["error"]["message"], error.code)

    @classmethod
    def of_engine(cls, status: int, body: bytes) -> Self:
        """With a status of 200, the body is an error in mid-stream, or is no reply at all."""
        message, code = body.decode(errors="replace"), None
        try:
            given = orjson.loads(body)
            error = given.get("error") or given
            message, code = (error, None) if isinstance(error, str) else (error["message"], error.get("code"))
        except MISSHAPEN:
            if status == 200:
                message = f"the engine failed, or its reply cannot be read: {message[:200]}"
        if status < 400:
            status = code if isinstance(code, int) and 400 <= code < 600 else 502
        return cls(status, str(message)[:_LONGEST_MESSAGE], code if isinstance(code, str) else None)

    @property
    def is_overflow(self) -> bool:
        return any(phrase in self.message for phrase in _OVERFLOW_PHRASES)

    def overflow_sizes(self) -> tuple[int, int] | None:
        """The least number of tokens that the call needs, and the context's. An engine may stop counting early."""
        if not (context := _CONTEXT.search(self.message)):
            return None
        length = _LENGTH.search(self.message)
        return max(int(length[1]) if length else 0, int(context[1]) + 1), int(context[1])
