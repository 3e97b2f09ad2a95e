"""A chat's reply as a message, or as the events of one."""

import orjson

from rollstitch.capture.apis.messages.errors import worded
from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.apis.translation.spelling import object_arguments, sealed
from rollstitch.capture.apis.translation.writer import Kind, ToolCall, Writer, sse
from rollstitch.capture.fields import Json

_DELTA = b'event: content_block_delta\ndata: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":'


class MessageWriter(Writer):
    def __init__(self, asked: Json) -> None:
        super().__init__(asked.get("model"))
        self._hides_thinking = (asked.get("thinking") or {}).get("display") == "omitted"
        self._stop_sequences = asked.get("stop_sequences") or []
        self._index = -1  # of the latest block
        self._before_delta: bytes | None = None  # None while the open block is hidden

    def _whole(self, reasoning: str, text: str, calls: list[ToolCall]) -> Json:
        content: list[Json] = []
        if reasoning:
            shown = "" if self._hides_thinking else reasoning
            content.append({"type": "thinking", "thinking": shown, "signature": self._signature(reasoning)})
        if text:
            content.append({"type": "text", "text": text})
        # A fragment keeps the numbers as the model wrote them.
        content += [_tool_use(call, orjson.Fragment(object_arguments(call.arguments))) for call in calls]
        return self._message(content) | self._stop(calls)

    def _start(self) -> bytes:
        return sse({"type": "message_start", "message": self._message([])})

    def _open_block(self, kind: Kind) -> bytes:
        if kind == "text":
            name, sent = b"text", self._block_start({"type": "text", "text": ""})
        else:
            name, sent = b"thinking", self._block_start({"type": "thinking", "thinking": "", "signature": ""})
        is_hidden = kind == "reasoning" and self._hides_thinking
        self._before_delta = None if is_hidden else _DELTA % (self._index, name, name)
        return sent

    def _delta(self, text: str) -> bytes:
        return b"" if self._before_delta is None else b"%b%b}}\n\n" % (self._before_delta, orjson.dumps(text))

    def _close_block(self, kind: Kind, text: str) -> bytes:
        if kind == "text":
            return self._block_stop()
        return self._block_delta({"type": "signature_delta", "signature": self._signature(text)}) + self._block_stop()

    def _sign_of_life(self) -> bytes:
        return sse({"type": "ping"})

    def _finish(self, calls: list[ToolCall]) -> bytes:
        sent = []
        for call in calls:
            sent.append(self._block_start(_tool_use(call, {})))
            sent.append(
                self._block_delta({"type": "input_json_delta", "partial_json": object_arguments(call.arguments)})
            )
            sent.append(self._block_stop())
        sent.append(sse({"type": "message_delta", "delta": self._stop(calls), "usage": self._usage()}))
        return b"".join(sent) + sse({"type": "message_stop"})

    def _fail(self, failure: Failure) -> bytes:
        return sse(worded(failure)[1])

    def _signature(self, reasoning: str) -> str:
        """Clients drop a block that has none."""
        return sealed(reasoning if self._hides_thinking else "")

    def _message(self, content: list[Json]) -> Json:
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content}
        return message | {"stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self.usage.cached,
            "output_tokens": self.usage.generated,
        }

    def _stop(self, calls: list[ToolCall]) -> Json:
        if self.ending == "truncated":
            reason = "max_tokens"
        elif self.ending == "aborted":
            reason = "refusal" if self.finish_reason == "content_filter" else "pause_turn"
        elif calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if self.stopped_at in self._stop_sequences else "end_turn"
        return {"stop_reason": reason, "stop_sequence": self.stopped_at if reason == "stop_sequence" else None}

    def _block_start(self, block: Json) -> bytes:
        self._index += 1
        return sse({"type": "content_block_start", "index": self._index, "content_block": block})

    def _block_delta(self, delta: Json) -> bytes:
        return sse({"type": "content_block_delta", "index": self._index, "delta": delta})

    def _block_stop(self) -> bytes:
        return sse({"type": "content_block_stop", "index": self._index})


def _tool_use(call: ToolCall, given: object) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": given}
