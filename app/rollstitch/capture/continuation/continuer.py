"""Plans a chat call's prompt: match its history to an earlier call, prove the joint, or else name the cause."""

import logging

import orjson
from starlette.types import ASGIApp, Scope

from rollstitch.capture.address import Address
from rollstitch.capture.asking import Asker
from rollstitch.capture.continuation.fingerprint import STEERING, fingerprints, reasoning_digest, steering_of, words_of
from rollstitch.capture.continuation.joint import spliced
from rollstitch.capture.continuation.lineage import Index, Lineage, Parent
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from rollstitch.capture.continuation.plan import Plan
from rollstitch.capture.continuation.renderer import Renderer
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.engines.errors import MISSHAPEN
from rollstitch.capture.engines.sampling import max_tokens_in
from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.recorder import Clients, cannot_record
from rollstitch.errors import RollstitchError, Unavailable

log = logging.getLogger(__name__)

# With any of these, the prompt is not the rendering of the messages, or the reply is not one new message.
_UNSUPPORTED = (
    "continue_final_message",
    "echo",
    "input_ids",
    "kv_transfer_params",
    "return_prompt_text",
    "truncate_prompt_tokens",
    "use_beam_search",
)


class Continuer:
    def __init__(self, app: ASGIApp, engine: Engine, clients: Clients) -> None:
        self._app, self._engine, self._lineage = app, engine, Lineage(clients)

    async def plan(self, address: Address, scope: Scope, request: Json, is_side_call: bool) -> Plan:
        """Raises `Unavailable` while the service is down, as the call's ``begin`` would."""
        if is_side_call:
            return Plan(request, Outcome.SIDE_CALL)
        plan = Plan(request, Outcome.FIRST_TURN)
        try:
            if (reply_at := _last_reply(request, self._engine)) is None:
                plan.context = _fingerprints(request, Index())[-1]
            else:
                await self._continue(plan, address, Renderer(Asker(self._app, scope), self._engine), reply_at)
        except NotContinued as refusal:
            plan.outcome = refusal.cause
        except Unavailable as error:
            log.warning("%s/%s cannot be read: %a", address.run, address.rollout_id, str(error))
            raise cannot_record() from None
        except RollstitchError as error:
            log.warning("%s/%s cannot be continued: %a", address.run, address.rollout_id, str(error))
            plan.outcome = Outcome.HISTORY_UNREADABLE
        return plan

    async def _continue(self, plan: Plan, address: Address, renderer: Renderer, reply_at: int) -> None:
        request, index = plan.request, await self._lineage.index(address)
        chain = _fingerprints(request, index)
        plan.context = chain[-1]
        call_id, note = index.match(chain[reply_at], reasoning_digest(words_of(request["messages"][reply_at])))
        if any(map(_has_media, request["messages"])):  # ids alone would not carry it
            raise NotContinued(Outcome.MEDIA)
        parent = await self._lineage.parent(address, call_id, note)
        plain = await renderer.render(request)
        if plain[: len(parent.sequence)] == parent.sequence:
            plan.outcome, plan.prompt = Outcome.UNCHANGED, plain
        else:
            await _check_steering(renderer, request, plain, parent)
            prompt = await spliced(renderer.render, request, reply_at, plain, parent)
            # Given ids, vLLM would quietly shorten the reply. It works out a default max_tokens from them itself.
            if len(prompt) + (max_tokens_in(request) or 1) > await renderer.context_limit():
                raise NotContinued(Outcome.CONTEXT_LIMIT)
            plan.outcome, plan.prompt, plan.added = Outcome.SPLICED, prompt, self._engine.as_prompt(prompt)
        plan.parent_call_id = call_id


def _last_reply(request: Json, engine: Engine) -> int | None:
    try:
        roles = [message["role"] for message in request["messages"]]
        loses_reply = roles[-1] == "assistant" and not engine.renders_last_reply
    except MISSHAPEN:  # the engine has the better words for such a request
        raise NotContinued(Outcome.UNSUPPORTED_REQUEST) from None
    if loses_reply or request.get("add_generation_prompt") is False or any(map(request.get, _UNSUPPORTED)):
        raise NotContinued(Outcome.UNSUPPORTED_REQUEST)
    return max((at for at, role in enumerate(roles) if role == "assistant"), default=None)


def _fingerprints(request: Json, index: Index) -> list[str]:
    try:
        return fingerprints(request, index.was_reasoned)
    except MISSHAPEN:  # the engine has the better words for such a request
        raise NotContinued(Outcome.UNSUPPORTED_REQUEST) from None


def _has_media(message: Json) -> bool:
    parts = message.get("content")
    return isinstance(parts, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


async def _check_steering(renderer: Renderer, request: Json, plain: list[int], parent: Parent) -> None:
    if steering_of(request) != parent.note.steering:
        unsteered = omitting(request, *STEERING)
        if await renderer.render(unsteered | orjson.loads(parent.note.steering)) != plain:
            raise NotContinued(Outcome.RENDERING_CHANGED)
