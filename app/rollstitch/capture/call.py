"""One model call: ``begin``, the engine's reply, then exactly one of its captures, ``cancel`` and ``lost``.

A cancel comes with the tokens that the agent had by then, as it may go on from them. The agent sees the reply's end
only after the outcome has been recorded.
"""

import asyncio
import socket
import time
from collections.abc import Callable
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollstitch.asgi import until_disconnect
from rollstitch.capture.address import SOURCE
from rollstitch.capture.asgi import refuse, with_json_body
from rollstitch.capture.engines import EngineFailed, ReplyReader, Uncapturable
from rollstitch.capture.engines.profile import Profile
from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.preparing import Prepared, Preparer, Request
from rollstitch.capture.prompts import Prompts
from rollstitch.capture.recorder import Recorder
from rollstitch.capture.relay import Relay, relay_for
from rollstitch.capture.settings import CaptureSettings
from rollstitch.capture.upstream import NotReached, Upstreams
from rollstitch.errors import Invalid, RollstitchError
from rollstitch.records.endings import AT_CEILING

_DISCONNECTED = "the agent disconnected before the reply's end"
_STOPPED = "the server stopped the call"


class _Exhausted(Invalid):
    """No SDK retries it."""


class Call:
    def __init__(
        self,
        settings: CaptureSettings,
        preparer: Preparer,
        recorder: Recorder,
        request: Request,
        upstreams: Upstreams,
        prompts: Prompts,
    ) -> None:
        self._read_long = partial(prompts.read, request.address)
        self._settings, self._preparer, self._recorder, self._request = settings, preparer, recorder, request
        self._api, self._upstreams, self._upstream = request.api, upstreams, upstreams.of(request.address)
        # Until it has begun. An engine may answer without asking for the body, as for a wrong key.
        self._use(Prepared(preparer.dialect(self._api.engine_path, request.fields), None, Profile(), b""))
        self._relay: Relay | None = None
        self._refusal: RollstitchError | None = None
        self._was_read = self._has_given_body = self._has_begun = self._is_complete = self._has_relayed = False
        self._left_at: float | None = None  # when the agent disconnected
        self._over = asyncio.Event()  # the engine has nobody left to generate for

    def _use(self, prepared: Prepared) -> None:
        self._dialect, self._plan, self._profile = prepared.dialect, prepared.plan, prepared.profile
        settings = self._settings
        self._reader = ReplyReader(settings.engine, self._dialect.request, route_shape=settings.layers_and_experts)

    async def run(self, engine: ASGIApp, receive: Receive, send: Send) -> None:
        self._send, self._scope = send, with_json_body(self._request.scope)
        self._recorder.tally.outcome = "cancelled"  # until it has another
        watcher = asyncio.create_task(self._watch(receive))
        try:
            try:
                await self._reach(engine)
            except asyncio.CancelledError:
                if self._was_read and self._refusal is None:  # even a begin that is under way will be stored
                    self._recorder.later(self._break_off(_STOPPED, time.time()))
                raise
            except Exception:
                if self._refusal is None and self._left_at is None:
                    await self._cancel("the engine raised an error")
                    raise
            await self._finish()
        finally:
            watcher.cancel()

    async def _reach(self, engine: ASGIApp) -> None:
        while True:
            try:
                return await engine(self._scope, self._to_engine, self._from_engine)
            except NotReached:
                self._has_given_body = False

    async def _watch(self, receive: Receive) -> None:
        await until_disconnect(receive)
        self._left_at = time.time()
        self._over.set()

    async def _to_engine(self) -> Message:
        # `begin` waits for the engine to ask for the body. So one that fails its API-key check records nothing.
        if not self._has_given_body:
            self._has_given_body = self._was_read = True
            try:
                if not self._has_begun:
                    await self._begin()
                body = await self._prepare()
                if not self._over.is_set():
                    return {"type": "http.request", "body": body, "more_body": False}
            except RollstitchError as error:
                self._refusal = error
                self._over.set()
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _begin(self) -> None:
        self._told = await self._recorder.begin()
        self._has_begun = True
        if self._told.exhausted and not self._recorder.is_side_call:
            raise _Exhausted("rollout_exhausted", f"{self._told.exhausted}; stop")

    async def _prepare(self) -> bytes:
        """The engine's request. It rests on one upstream's answers, so it is made anew if that one is found dead."""
        prepared = None
        while (upstream := self._upstreams.of(self._request.address)) is not self._upstream or prepared is None:
            if upstream is not self._upstream:
                self._upstream.failed()
            self._upstream, self._scope[SOURCE] = upstream, upstream.url
            prepared = await self._preparer.prepare(self._request, upstream, self._told, self._recorder.is_side_call)
        self._use(prepared)
        self._mode = self._profile.logprobs_mode(self._settings.logprobs_mode)
        return prepared.body

    async def _from_engine(self, message: Message) -> None:
        if self._over.is_set():
            return
        if message["type"] == "http.response.start":
            self._relay = relay_for(message, self._api, self._dialect, self._reader, self._read_long, self._send)
            if self._has_begun:
                self._relay.headers.append((b"x-model-call-id", self._recorder.call_id.encode()))
            await self._relay.open()
        elif message["type"] == "http.response.body" and self._relay is not None:
            is_last = not message.get("more_body")
            if live := self._relay.add(message.get("body", b""), is_last):
                self._has_relayed = True
                await self._send({"type": "http.response.body", "body": live, "more_body": True})
            if is_last:
                self._is_complete = True
                self._over.set()

    async def _finish(self) -> None:
        if self._refusal is not None:
            if isinstance(self._refusal, _Exhausted):
                await self._recorder.cancel(self._refusal.detail, time.time(), AT_CEILING)
            else:
                await self._cancel(self._refusal.detail)
            self._recorder.tally.outcome = "refused"
            await refuse(self._send, self._api, self._refusal)
        elif self._left_at is not None:
            await self._cancel(_DISCONNECTED)
        elif self._relay is None or not self._is_complete:
            self._upstream.failed()
            await self._cancel("the engine's reply broke off")
            if self._relay is not None:
                await self._relay.break_off()
        else:
            is_captured = await self._record(self._relay)
            if self._left_at is None:
                await self._relay.release()
            elif is_captured or not self._has_relayed:
                self._recorder.tally.outcome = "cancelled"
                await self._recorder.cancel(_DISCONNECTED, self._left_at, self._unreleased_ending)

    @property
    def _unreleased_ending(self) -> str | None:
        """For the cancel of a whole reply whose end was held back. The agent may go on from the rest."""
        return "abort" if self._has_relayed else None

    async def _record(self, relay: Relay) -> bool:
        """Whether the reply gave captures."""
        if relay.status >= 500:
            self._upstream.failed()
        if relay.status != 200:
            await self._cancel(f"the engine answered {relay.status}")
            return False
        self._upstream.answered()
        try:
            captures = self._captures(self._reader.captures, relay, time.time())
        except EngineFailed as failure:
            await self._cancel(failure.detail)
        except Uncapturable as refusal:
            await self._recorder.lose(relay.fault or refusal.detail)
        else:
            if self._plan is not None:
                self._plan.note(captures, self._reader.choices)
            self._api.mark(captures, self._reader.choices)
            try:
                await self._recorder.capture(captures)
            except asyncio.CancelledError:
                self._recorder.later(self._recorder.cancel(_STOPPED, time.time(), self._unreleased_ending, captures))
                raise
            return True
        return False

    def _captures(self, read: Callable[..., list[Json]], relay: Relay, at: float) -> list[Json]:
        settings, address, profile = self._settings, self._recorder.address, self._profile
        adds_grammar = profile.adds_grammar
        if adds_grammar is None and any(choice.message.tool_calls for choice in self._reader.choices):
            adds_grammar = True  # the engine could not rule it out
        captures = read(
            address.rollout_id,
            self._recorder.call_id,
            attempt=address.attempt,
            side_call=self._recorder.is_side_call or None,
            created_at=at,
            source=settings.source or self._upstream.url or _own_address(self._scope),
            logprobs_mode=self._mode,
            sampling={"shaped_by": profile.shaped_by},
            server_adds_grammar=adds_grammar,
        )
        if relay.fault is not None:
            raise Uncapturable(relay.fault)
        for capture in captures:
            sampling = capture["sampling"]
            if (limit := profile.max_tokens(sampling.get("max_tokens"), len(capture["prompt_token_ids"]))) is not None:
                sampling["max_tokens"] = limit
        if captures and self._plan is not None:
            self._plan.mark(captures)
        # What the agent or the engine added on its own would be on some calls and not on others.
        unwanted = [] if settings.routes else ["routed_experts", "routed_experts_start"]
        if not self._dialect.has_heads:
            unwanted.append("top_logprobs")
        return [omitting(capture, *unwanted) for capture in captures]

    async def _cancel(self, reason: str) -> None:
        if self._has_begun:
            await self._break_off(reason, self._left_at or time.time())

    async def _break_off(self, reason: str, at: float) -> None:
        relay = self._relay
        try:
            relayed = self._captures(self._reader.cut_captures, relay, at) if relay and self._has_relayed else []
        except Uncapturable as refusal:
            await self._recorder.lose(f"{reason}, and the agent has tokens that cannot be captured: {refusal.detail}")
        else:
            if relayed and self._plan is not None:
                self._plan.note(relayed, [each for each in self._reader.choices if each.has_output], is_whole=False)
            await self._recorder.cancel(reason, at, relay.finish_reason if relay else None, relayed)


def _own_address(scope: Scope) -> str:
    _, port = scope.get("server") or (None, None)
    return f"{socket.gethostname()}:{port}" if port else socket.gethostname()
