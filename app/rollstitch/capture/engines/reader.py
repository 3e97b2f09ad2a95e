"""One reader for every engine: events go in, and captures or one refusal come out."""

from collections.abc import Sequence
from typing import Any, Literal

from rollstitch.capture.engines.errors import EngineFailed, Uncapturable
from rollstitch.capture.engines.grammar import may_have_grammar
from rollstitch.capture.engines.llama_cpp import LlamaCppReply
from rollstitch.capture.engines.media import media_spans
from rollstitch.capture.engines.reply import ABORTS, WHOLE_REPLY, Choice, Json, Reply
from rollstitch.capture.engines.sglang import SglangReply
from rollstitch.capture.engines.sse import DONE, EventSplitter
from rollstitch.capture.engines.vllm import VllmReply
from rollstitch.records.capture import Capture
from rollstitch.records.errors import Invalid, shown, validated
from rollstitch.records.parsing import Unreadable, parse_json

Engine = Literal["vllm", "sglang", "llama.cpp"]
_REPLIES: dict[str, type[Reply]] = {"vllm": VllmReply, "sglang": SglangReply, "llama.cpp": LlamaCppReply}
# What reading raises where a value has not the shape that an engine gives it.
_MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, EOFError, RecursionError)
_LONGEST_MESSAGE = 500


class ReplyReader:
    """Reads the reply to ``request``, which is the body that the engine got.

    ``prompt_token_ids`` stands in where neither holds the ids of the one prompt. ``route_shape`` is SGLang's
    ``(layers, k)``.
    """

    def __init__(
        self,
        engine: Engine,
        request: Json,
        *,
        prompt_token_ids: object = None,
        route_shape: Sequence[int] | None = None,
    ) -> None:
        if engine not in _REPLIES:
            raise Invalid("invalid_request", f"engine is {shown(engine)}; use one of {', '.join(_REPLIES)}")
        self._reply = _REPLIES[engine](request, prompt_token_ids, route_shape)
        self._fault: EngineFailed | Uncapturable | None = None

    @property
    def choices(self) -> list[Choice]:
        """In the order of their captures."""
        return [choice for _, choice in sorted(self._reply.choices.items())]

    @property
    def failure(self) -> EngineFailed | None:
        """The engine's error, from the event that reports it on."""
        return self._fault if isinstance(self._fault, EngineFailed) else None

    def add(self, event: Any) -> None:
        """Takes a parsed stream event or a whole parsed reply. It never raises, and the caller may then change it."""
        for each in event if isinstance(event, list) else (event,):
            try:
                if error := each if each.get("object") == "error" else each.get("error"):
                    message = str(error.get("message") if isinstance(error, dict) else error)
                    raise EngineFailed(f"the engine reported an error: {message[:_LONGEST_MESSAGE]}")
                if self._fault is None:
                    self._reply.add(each)
            except EngineFailed as failure:  # whatever else was wrong, the agent got no reply
                self._fault = failure
            except Uncapturable as refusal:
                self._fault = self._fault or refusal
            except _MISSHAPEN as cause:
                self._fault = self._fault or _misshapen(cause)

    def captures(self, rollout_id: str, model_call_id: str, **fields: Any) -> list[Json]:
        """One for each choice, with ``fields`` added. Choice i > 0 is the call ``{model_call_id}.{i}``."""
        if self._fault is not None:
            raise self._fault
        try:
            captures = self._captures(rollout_id, model_call_id, _stated(fields))
        except _MISSHAPEN as error:
            raise _misshapen(error) from None
        try:
            for capture in captures:
                validated(Capture, capture)
        except Invalid as error:
            raise Uncapturable(f"the reply gives no valid capture: {error.detail}") from None
        return captures

    def _captures(self, rollout_id: str, model_call_id: str, fields: Json) -> list[Json]:
        reply, captures = self._reply, []
        exact, media = reply.exact_choices(), media_spans(reply.request, reply.placeholders, model_call_id)
        is_raw = fields.get("logprobs_mode") == "raw"
        for index, (choice, tokens) in enumerate(exact):
            call_id = f"{model_call_id}.{index}" if index else model_call_id
            status = "incomplete" if choice.finish_reason in ("length", *ABORTS) else "completed"
            read = tokens | reply.labels | choice.own_labels
            read |= {"media": fields.get("media", media), "output_items": choice.message.items(call_id, status)}
            capture = {"rollout_id": rollout_id, "model_call_id": call_id} | fields
            if is_raw and may_have_grammar(reply.request, bool(choice.message.tool_calls)):
                capture["logprobs_mode"] = "constrained"
            captures.append(capture | _stated(read))
        return captures


def read_reply(
    engine: Engine,
    request: Json,
    response: object,
    rollout_id: str,
    model_call_id: str,
    *,
    prompt_token_ids: object = None,
    route_shape: Sequence[int] | None = None,
    **fields: Any,
) -> list[Json]:
    """The captures of a whole reply, in any form that `events_of` takes."""
    reader = ReplyReader(engine, request, prompt_token_ids=prompt_token_ids, route_shape=route_shape)
    reader.add(events_of(response))
    return reader.captures(rollout_id, model_call_id, **fields)


def events_of(response: object) -> list[Any]:
    """Takes parsed JSON, a list of parsed events, or the raw body, JSON or SSE, as text or bytes."""
    if isinstance(response, str):
        response = response.encode(errors="replace")
    if not isinstance(response, bytes):
        return response if isinstance(response, list) else [response]
    if response.lstrip().startswith((b"{", b"[")):
        parsed = _parsed(response)
        return parsed if isinstance(parsed, list) else [parsed]
    splitter = EventSplitter()
    return [_parsed(data) for data in splitter.feed(response) + splitter.close() if data != DONE]


def _parsed(text: bytes) -> Any:
    value = parse_json(text)
    if isinstance(value, Unreadable):
        raise Uncapturable(f"the reply is cut short, or is not JSON; {WHOLE_REPLY}")
    return value


def _stated(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _misshapen(error: Exception) -> Uncapturable:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    return Uncapturable(
        f"the request or the reply is not as this engine writes them ({cause[:200]}); check engine, and {WHOLE_REPLY}"
    )
