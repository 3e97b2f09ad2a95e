"""Tells before a run what an engine's template does to each kind of turn."""

from contextlib import suppress
from dataclasses import dataclass, replace

from rollstitch.capture.asking import Asker
from rollstitch.capture.continuation.joint import Joint
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.continuation.renderer import Renderer
from rollstitch.capture.continuation.stand_ins import (
    NO_HISTORY,
    Render,
    shared_start,
    stand_in,
    with_arguments,
    with_text,
)
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.fields import Json
from rollstitch.wire.arrays import Array

_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "Where."}}}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": _PARAMETERS}}]
_CALL = {"id": "lookedat1", "type": "function", "function": {"name": "look", "arguments": '{"a": "it"}'}}
_ANSWER = {"role": "assistant", "content": "It is red."}
_MORE = {"role": "user", "content": "More."}


@dataclass(frozen=True, slots=True)
class Finding:
    chains: bool  # the plain rendering keeps such a turn in the history as it was prompted and written
    refusal: Outcome | None  # why exact continuation cannot continue it; None if it can


async def survey(asker: Asker, engine: Engine, model: str | None) -> dict[str, Finding]:
    """For a turn of ``text``, a ``tool_call`` and a turn with ``reasoning``. Nothing is generated."""
    render, request = Renderer(asker, engine).render, {} if model is None else {"model": model}
    calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
    result = {"role": "tool", "tool_call_id": _CALL["id"], "content": "Red."}
    reasoned = [_ANSWER | {"reasoning": text, "reasoning_content": text} for text in ("Hm.", "Aha.")]
    text = await _finding(render, request, with_text(_ANSWER), _MORE)
    if text.chains and engine.renders_last_reply:
        text = replace(text, chains=await _keeps_its_ending(render, request))
    return {
        "text": text,
        "tool_call": await _finding(render, request | {"tools": _TOOLS}, [calling, with_arguments(calling)[0]], result),
        "reasoning": await _finding(render, request, reasoned, _MORE),
    }


async def _finding(render: Render, request: Json, replies: list[Json], new: Json) -> Finding:
    """``replies`` differ in the part that the history must keep."""

    def chat(*messages: Json) -> Json:
        return request | {"messages": [*NO_HISTORY, *messages]}

    chains = False
    try:
        prompt, plain = await render(chat()), await render(chat(replies[0], new))
        is_shown = not _starts(await render(chat(replies[1], new)), plain)
        later = await render(chat(replies[0], new, _ANSWER, _MORE))
        chains = is_shown and _starts(plain, prompt) and _starts(later, plain)
        # A cut reply needs the whole proof. Only a real one can show how the model ends its turns.
        await Joint(render, chat(replies[0], new), len(NO_HISTORY), plain).after(prompt, is_cut=True)
    except NotContinued as refusal:
        return Finding(chains, None if refusal.cause is Outcome.UNKNOWN_ENDING else refusal.cause)
    return Finding(chains, None)


async def _keeps_its_ending(render: Render, request: Json) -> bool:
    """Whether an answer ends in the same token in the history as it does at the end of a chat."""
    with suppress(NotContinued):
        last = await stand_in(render, request | {"add_generation_prompt": False}, with_text(_ANSWER), [])
        earlier = await stand_in(render, request, with_text(_ANSWER), [_MORE])
        if last and earlier:
            return _starts(earlier.after, last.after[:1])
    return True


def _starts(tokens: Array, start: Array) -> bool:
    return shared_start(tokens, start) == len(start)
