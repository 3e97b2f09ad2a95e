"""One reader for every engine: events go in, and captures or one refusal come out."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

from rollstitch.capture.engines.coercion import coerced
from rollstitch.capture.engines.errors import MISSHAPEN, EngineFailed, Uncapturable
from rollstitch.capture.engines.llama_cpp import LlamaCppReply
from rollstitch.capture.engines.media import media_spans
from rollstitch.capture.engines.reply import WHOLE_REPLY, Choice, Reply
from rollstitch.capture.engines.sampling import MODEL_SETTINGS, merged
from rollstitch.capture.engines.sglang.reply import SglangReply
from rollstitch.capture.engines.sse import DONE, EventSplitter
from rollstitch.capture.engines.vllm.reply import VllmReply
from rollstitch.capture.fields import Json, stated
from rollstitch.errors import Invalid, shown
from rollstitch.records.capture import Capture
from rollstitch.records.endings import ending_of_reply
from rollstitch.records.sampling import Sampling
from rollstitch.records.validation import validated
from rollstitch.wire.parsing import Unreadable, parse_json

EngineName = Literal["vllm", "sglang", "llama.cpp"]
_REPLIES: dict[str, type[Reply]] = {"vllm": VllmReply, "sglang": SglangReply, "llama.cpp": LlamaCppReply}
_LONGEST_MESSAGE = 500


class ReplyReader:
    """Reads the reply to ``request``, which is the body that the engine got.

    ``prompt_token_ids`` stands in where neither holds the ids of the one prompt. ``route_shape`` is SGLang's
    ``(layers, k)``.
    """

    def __init__(
        self,
        engine: EngineName,
        request: Json,
        *,
        prompt_token_ids: object = None,
        route_shape: Sequence[int] | None = None,
    ) -> None:
        if engine not in _REPLIES:
            raise Invalid("invalid_request", f"engine is {shown(engine)}; use one of {', '.join(_REPLIES)}")
        self._reply = _REPLIES[engine](coerced(request), prompt_token_ids, route_shape)
        self._refusal: Uncapturable | None = None
        self.failure: EngineFailed | None = None  # the engine's error, from the event that reports it on

    @property
    def choices(self) -> list[Choice]:
        """In the order of their captures."""
        return [choice for _, choice in sorted(self._reply.choices.items())]

    def finish_reason_of(self, error: str) -> str | None:
        """For a cancel: ``length`` if the engine's error says that the prompt has outgrown the context."""
        return "length" if any(phrase in error for phrase in self._reply.overflow_phrases) else None

    def add(self, event: Any) -> None:
        """Takes a parsed stream event or a whole parsed reply. It never raises, and the caller may then change it."""
        for each in event if isinstance(event, list) else (event,):
            try:
                error = each if each.get("object") == "error" else each.get("error")
                if error:
                    message = str(error.get("message") if isinstance(error, dict) else error)
                    raise EngineFailed(f"the engine reported an error: {message[:_LONGEST_MESSAGE]}")
                if self._refusal is None and self.failure is None:
                    self._reply.add(each)
            except EngineFailed as failure:
                self.failure = failure
            except Uncapturable as refusal:
                self._refusal = self._refusal or refusal
            except MISSHAPEN as cause:
                self._refusal = self._refusal or _misshapen(cause)

    def captures(self, rollout_id: str, model_call_id: str, **fields: Any) -> list[Json]:
        """One for each choice, with ``fields`` added. Choice i > 0 is the call ``{model_call_id}.{i}``.

        ``server_adds_grammar`` among them says whether the server puts a grammar on this call, if that is known.
        """
        if self.failure is not None:  # whatever else was wrong, the agent got no reply
            raise self.failure
        return self._checked(self._reply.exact_choices, rollout_id, model_call_id, stated(fields))

    def cut_captures(self, rollout_id: str, model_call_id: str, **fields: Any) -> list[Json]:
        """For a stream that broke off or failed: an aborted capture of each choice that had tokens by then."""
        return self._checked(self._reply.cut_choices, rollout_id, model_call_id, stated(fields))

    def _checked(self, read: Callable[[], dict[int, Json]], rollout_id: str, call_id: str, fields: Json) -> list[Json]:
        if self._refusal is not None:
            raise self._refusal
        adds_grammar = fields.pop("server_adds_grammar", None)
        try:
            exact, captures = read(), []
            media = fields.get("media", media_spans(self._reply.request, self._reply.placeholders, call_id))
            for index, tokens in exact.items():
                ids = {"rollout_id": rollout_id, "model_call_id": f"{call_id}.{index}" if index else call_id}
                captures.append(self._capture(index, ids | fields | stated(tokens | {"media": media}), adds_grammar))
        except MISSHAPEN as error:
            raise _misshapen(error) from None
        try:
            for capture in captures:
                validated(Capture, capture)
        except Invalid as error:
            raise Uncapturable(f"the reply gives no valid capture: {error.detail}") from None
        return captures

    def _capture(self, index: int, capture: Json, server_adds_grammar: bool | None) -> Json:
        reply, choice = self._reply, self._reply.choices[index]
        read = reply.sampling(index)
        capture |= stated(reply.labels | choice.own_labels | {"temperature": read.pop("temperature", None)})
        if reply.has_grammar(index, server_adds_grammar):
            read["shaped_by"].append("grammar")
            if capture.get("logprobs_mode") == "raw":
                capture["logprobs_mode"] = "constrained"
        # A stated mode invites layouts to trust the logprobs, and they take an absent setting to be off.
        has_unknown_settings = "sampling" not in capture and not read.keys() >= MODEL_SETTINGS
        if "logprobs_mode" in capture and has_unknown_settings and reply.takes_model_defaults():
            read["shaped_by"].append("unstated_defaults")
        if sampling := merged(capture.pop("sampling", {}), read):
            capture["sampling"] = sampling
        ending = ending_of_reply(choice.finish_reason, len(choice.logprobs), cast(Sampling, sampling))
        status = "completed" if ending == "completed" else "incomplete"
        return capture | {"output_items": choice.message.items(capture["model_call_id"], status)}


def read_reply(
    engine: EngineName,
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


def _misshapen(error: Exception) -> Uncapturable:
    cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    return Uncapturable(
        f"the request or the reply is not as this engine writes them ({cause[:200]}); check engine, and {WHOLE_REPLY}"
    )
