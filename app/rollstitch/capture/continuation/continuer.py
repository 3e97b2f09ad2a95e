"""Plans a chat call's prompt: match its history to an earlier call, prove the joint, or else name the cause."""

import logging

import numpy as np
import orjson
from cachetools import TTLCache
from starlette.types import ASGIApp, Scope

from rollstitch.capture.address import Address
from rollstitch.capture.asking import Asker
from rollstitch.capture.continuation.fingerprint import (
    STEERING,
    after_reply,
    deferred_digest,
    fingerprints,
    steering_of,
    words_of,
)
from rollstitch.capture.continuation.index import Index
from rollstitch.capture.continuation.joint import Joint
from rollstitch.capture.continuation.lineage import Lineage, Parent
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.continuation.plan import Plan
from rollstitch.capture.continuation.renderer import Renderer
from rollstitch.capture.continuation.stand_ins import NO_HISTORY, all_of, stand_in, with_text
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.media import has_media
from rollstitch.capture.engines.sampling import max_tokens_in
from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.recorder import Clients, cannot_record
from rollstitch.capture.upstream import REFRESH_SECONDS
from rollstitch.errors import RollstitchError, Unavailable
from rollstitch.wire.arrays import Array

log = logging.getLogger(__name__)

# With any of these, the prompt is not the rendering of the messages, or the reply is not one new message.
_UNSUPPORTED = (
    "echo",
    "input_ids",
    "kv_transfer_params",
    "return_prompt_text",
    "truncate_prompt_tokens",
    "use_beam_search",
)
_MOST_MODELS = 1024


class Continuer:
    def __init__(self, app: ASGIApp, engine: Engine, clients: Clients) -> None:
        self._app, self._engine, self._lineage = app, engine, Lineage(clients)
        self._context_limits: TTLCache[str, int] = TTLCache(_MOST_MODELS, REFRESH_SECONDS)

    async def plan(self, address: Address, scope: Scope, request: Json, is_side_call: bool) -> Plan:
        """Raises `Unavailable` while the service is down, as the call's ``begin`` would."""
        plan = Plan(request, Outcome.SIDE_CALL if is_side_call else Outcome.FIRST_TURN, self._lineage)
        try:
            await self._continue(plan, address, Renderer(Asker(self._app, scope), self._engine))
        except NotContinued as refusal:
            plan.outcome = refusal.cause
        except MISSHAPEN:  # the engine has the better words for such a request
            plan.outcome = Outcome.UNSUPPORTED_REQUEST
        except Unavailable as error:
            log.warning("%s/%s cannot be read: %a", address.run, address.rollout_id, str(error))
            raise cannot_record() from None
        except RollstitchError as error:
            log.warning("%s/%s cannot be continued: %a", address.run, address.rollout_id, str(error))
            plan.outcome = Outcome.HISTORY_UNREADABLE
        if is_side_call:
            plan.outcome = Outcome.SIDE_CALL
        return plan

    async def _continue(self, plan: Plan, address: Address, renderer: Renderer) -> None:
        request, messages = plan.request, plan.request["messages"]
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        index = await self._lineage.index(address) if replies else Index()
        chain = fingerprints(request, index.what_was_written)
        plan.context = chain[-1]
        if _has_prefill(request, self._engine):
            plan.context, plan.prefill = chain[replies.pop()], words_of(messages[-1])
        if plan.outcome is Outcome.SIDE_CALL:
            return
        if plan.prefill is not None and (resumed := index.resumed(plan.context, plan.prefill)):
            call_id, note, added = resumed
            plan.parent, plan.resumes_parent = await self._lineage.parent(address, call_id, note), True
            await self._resume(plan, plan.parent, added, renderer)
            return
        if replies:
            reply_at = replies[-1]
            echo = words_of(messages[reply_at])
            call_id, note = index.match(after_reply(chain[reply_at], echo, messages[reply_at].get("name")), echo)
            plan.parent = await self._lineage.parent(address, call_id, note)
            await self._extend(plan, plan.parent, reply_at, renderer)

    async def _extend(self, plan: Plan, parent: Parent, reply_at: int, renderer: Renderer) -> None:
        _check_ids_suffice(plan.request)
        plan.prompt = await renderer.render(plan.request)
        if parent.starts(plan.prompt):
            plan.outcome = Outcome.UNCHANGED
            return
        _check_deferred(plan.request, parent, reply_at)
        joint = Joint(renderer.render, plan.request, reply_at, plan.prompt)
        await self._splice(plan, parent, await joint.after(parent.sequence, parent.note.is_cut), renderer)

    async def _resume(self, plan: Plan, parent: Parent, added: str, renderer: Renderer) -> None:
        """After a stand-in comes the agent's text, and the end of the turn if the engine cannot leave one open."""
        _check_ids_suffice(plan.request)
        _check_deferred(plan.request, parent, -1)
        found = await stand_in(renderer.render, plan.request, with_text({"role": "assistant"}, added), [])
        if found is None:
            raise NotContinued(Outcome.JOINT_UNPROVED)
        is_closed = not added and np.array_equal(found.after[:1], parent.sequence[-1:])
        await self._splice(plan, parent, found.after[int(is_closed) :], renderer)

    async def _splice(self, plan: Plan, parent: Parent, new: Array, renderer: Renderer) -> None:
        await _check_steering(renderer, plan.request, parent)
        prompt = np.concatenate([parent.sequence, new])
        # Given ids, vLLM would quietly shorten the reply. It works out a default max_tokens from them itself.
        needed, model = len(prompt) + (max_tokens_in(plan.request) or 1), str(plan.request.get("model"))
        if needed > (limit := self._context_limits.get(model, 0)):
            limit = self._context_limits[model] = await renderer.context_limit()
        if needed > limit:
            raise NotContinued(Outcome.CONTEXT_LIMIT)
        ids = orjson.Fragment(orjson.dumps(prompt, option=orjson.OPT_SERIALIZE_NUMPY))
        plan.outcome, plan.prompt, plan.added = Outcome.SPLICED, prompt, self._engine.as_prompt(ids)


def _has_prefill(request: Json, engine: Engine) -> bool:
    """Raises for a request that asks neither for a new reply nor for the rest of a reply's text."""
    last = request["messages"][-1]
    if has_prefill := bool(request.get("continue_final_message")):
        is_supported = last["role"] == "assistant" and not (last.get("tool_calls") or last.get("name"))
    else:
        loses_reply = last["role"] == "assistant" and not engine.renders_last_reply
        is_supported = not loses_reply and request.get("add_generation_prompt") is not False
    if not is_supported or any(map(request.get, _UNSUPPORTED)):
        raise NotContinued(Outcome.UNSUPPORTED_REQUEST)
    return has_prefill


def _check_ids_suffice(request: Json) -> None:
    """With media, vLLM's chat route ignores ids, and SGLang's takes them and drops the media."""
    if has_media(request):
        raise NotContinued(Outcome.MEDIA)


def _check_deferred(request: Json, parent: Parent, reply_at: int) -> None:
    """The tools that the new messages define may have been there all along, or be new. No other may differ."""
    if all(deferred_digest(request, until) != parent.note.deferred for until in (reply_at, None)):
        raise NotContinued(Outcome.RENDERING_CHANGED)


async def _check_steering(renderer: Renderer, request: Json, parent: Parent) -> None:
    if steering_of(request) != parent.note.steering:
        now = omitting(request, "continue_final_message", "add_generation_prompt") | {"messages": NO_HISTORY}
        before = omitting(now, *STEERING) | orjson.loads(parent.note.steering)
        one, other = await all_of(renderer.render(now), renderer.render(before))
        if not np.array_equal(one, other):
            raise NotContinued(Outcome.RENDERING_CHANGED)
