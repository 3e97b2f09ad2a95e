"""A chat's reply as a response, or as the events of one."""

import time
import uuid

import orjson

from rollstitch.capture.apis.responses.errors import response_error, worded
from rollstitch.capture.apis.responses.ids import item_id
from rollstitch.capture.apis.responses.tools import input_in
from rollstitch.capture.apis.translation.failure import Failure
from rollstitch.capture.apis.translation.spelling import object_arguments, sealed
from rollstitch.capture.apis.translation.tools import Toolbox
from rollstitch.capture.apis.translation.writer import Kind, ToolCall, Writer, sse
from rollstitch.capture.fields import Json, stated

_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning", "temperature", "text"),
    *("top_p", "tools", "tool_choice", "parallel_tool_calls", "store"),
)
_APPLIED = {"temperature": "temperature", "top_p": "top_p", "max_output_tokens": "max_tokens"}  # over the echo
_DEFAULTS: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "store": True}
_PART_TYPES: dict[Kind, str] = {"reasoning": "reasoning_text", "text": "output_text"}


class ResponseWriter(Writer):
    def __init__(self, asked: Json, tools: Toolbox) -> None:
        super().__init__(asked.get("model"))
        self._echo = dict.fromkeys(_ECHOED) | _DEFAULTS | stated({name: asked.get(name) for name in _ECHOED})
        include = asked.get("include")
        self._seals_reasoning = isinstance(include, list) and "reasoning.encrypted_content" in include
        self._tools, self._created_at = tools, int(time.time())
        self._output: list[Json] = []  # the items that are done
        self._sequence = -1
        self._before_delta = b""

    def _whole(self, reasoning: str, text: str, calls: list[ToolCall]) -> Json:
        if reasoning:
            self._output.append(self._item("reasoning", reasoning))
        if text or not calls:
            self._output.append(self._item("text", text))
        self._output += [self._call(call, number) for number, call in enumerate(calls)]
        return self._final()

    def _start(self) -> bytes:
        return self._send("response.created", response=self._response("in_progress")) + self._sign_of_life()

    def _open_block(self, kind: Kind) -> bytes:
        item = self._item(kind, None)
        place, name = self._place(item) | {"content_index": 0}, f"response.{_PART_TYPES[kind]}.delta"
        self._before_delta = sse({"type": name} | place | _logprobs(kind)).removesuffix(b"}\n\n")
        return self._added(item) + self._send("response.content_part.added", **place, part=_part(kind, ""))

    def _delta(self, text: str) -> bytes:
        self._sequence += 1
        return b'%b,"sequence_number":%d,"delta":%b}\n\n' % (self._before_delta, self._sequence, orjson.dumps(text))

    def _close_block(self, kind: Kind, text: str) -> bytes:
        item = self._item(kind, text)
        place = self._place(item) | {"content_index": 0}
        return (
            self._send(f"response.{_PART_TYPES[kind]}.done", **place, **_logprobs(kind), text=text)
            + self._send("response.content_part.done", **place, part=item["content"][0])
            + self._done(item)
        )

    def _sign_of_life(self) -> bytes:
        return self._send("response.in_progress", response=self._response("in_progress"))

    def _finish(self, calls: list[ToolCall]) -> bytes:
        sent = [self._call_events(self._call(call, number)) for number, call in enumerate(calls)]
        if not (calls or self._count("message")):  # an empty reply is still a turn of the history
            sent.append(self._open_block("text") + self._close_block("text", ""))
        response = self._final()
        return b"".join(sent) + self._send(f"response.{response['status']}", response=response)

    def _fail(self, failure: Failure) -> bytes:
        """OpenAI's SDK raises at the first event, and Codex reads only the second."""
        sent, error = b"" if self.id else self._begin({"id": uuid.uuid4().hex}), worded(failure)[1]["error"]
        sent += self._send("error", code=error["code"], message=error["message"], param=error["param"], error=error)
        return sent + self._send("response.failed", response=self._response("failed", error=response_error(failure)))

    @property
    def _status(self) -> str:
        return "completed" if self.ending == "completed" else "incomplete"

    def _response(self, status: str, **fields: object) -> Json:
        identity = {"id": self.id, "object": "response", "created_at": self._created_at, "model": self.model}
        state = {"status": status, "output": self._output, "error": None, "incomplete_details": None, "usage": None}
        return identity | state | self._echo | fields

    def _final(self) -> Json:
        usage = self.usage
        details: Json | None = None
        if self.ending == "truncated":
            details = {"reason": "max_output_tokens"}
        elif self.ending == "aborted":
            details = {"reason": "content_filter" if self.finish_reason == "content_filter" else None}
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.generated,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.generated,
        }
        applied = stated({name: (self.sampling or {}).get(own) for name, own in _APPLIED.items()})
        return self._response(self._status, incomplete_details=details, usage=counts, **applied)

    def _item(self, kind: Kind, text: str | None) -> Json:
        """Without text, as it is when it opens."""
        content = [] if text is None else [_part(kind, text)]
        if kind == "text":
            identity = {"id": item_id(self.id, "message", 0), "type": "message", "role": "assistant"}
            return identity | {"status": "in_progress" if text is None else self._status, "content": content}
        item: Json = {"id": item_id(self.id, "reasoning", self._count("reasoning")), "type": "reasoning"}
        item |= {"summary": [], "content": content}
        return item | {"encrypted_content": sealed(text)} if text and self._seals_reasoning else item

    def _call(self, call: ToolCall, number: int) -> Json:
        origin = self._tools.origin_of(call.name)
        item = {"id": item_id(self.id, "function_call", number), "call_id": call.id, "status": self._status}
        if origin.kind == "tool_search":
            arguments = orjson.Fragment(object_arguments(call.arguments))
            return item | {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        item |= stated({"name": origin.name, "namespace": origin.namespace})
        if origin.kind == "custom":
            return item | {"type": "custom_tool_call", "input": input_in(call.arguments)}
        return item | {"type": "function_call", "arguments": call.arguments or "{}"}

    def _call_events(self, item: Json) -> bytes:
        if item["type"] == "tool_search_call":
            return self._added(item | {"status": "in_progress"}) + self._done(item)
        field, place = "input" if "input" in item else "arguments", self._place(item)
        name = f"response.{item['type']}_{field}"
        return (
            self._added(item | {field: "", "status": "in_progress"})
            + self._send(f"{name}.delta", **place, delta=item[field])
            + self._send(f"{name}.done", **place, name=item["name"], **{field: item[field]})
            + self._done(item)
        )

    def _count(self, item_type: str) -> int:
        return sum(item["type"] == item_type for item in self._output)

    def _place(self, item: Json) -> Json:
        return {"item_id": item["id"], "output_index": len(self._output)}

    def _added(self, item: Json) -> bytes:
        return self._send("response.output_item.added", output_index=len(self._output), item=item)

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._send("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _send(self, event_type: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return sse({"type": event_type, "sequence_number": self._sequence} | fields)


def _part(kind: Kind, text: str) -> Json:
    part: Json = {"type": _PART_TYPES[kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == "text" else part


def _logprobs(kind: Kind) -> Json:
    return {"logprobs": []} if kind == "text" else {}
