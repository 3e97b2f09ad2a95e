"""One model call: ``begin``, the engine's reply, then exactly one of its captures, ``cancel`` and ``lost``.

The agent sees the reply's end only after that outcome has been recorded.
"""

import asyncio
import socket
import time
from typing import Any

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollstitch.capture.address import SOURCE
from rollstitch.capture.asgi import refuse, until_disconnect, with_json_body
from rollstitch.capture.continuation import Plan
from rollstitch.capture.dialects import Dialect
from rollstitch.capture.engines import EngineFailed, ReplyReader, Uncapturable
from rollstitch.capture.recorder import Recorder
from rollstitch.capture.relay import Relay, relay_for
from rollstitch.capture.settings import CaptureSettings
from rollstitch.records.errors import Invalid, RollstitchError

_DISCONNECTED = "the agent disconnected before the reply's end"


class Call:
    def __init__(
        self, settings: CaptureSettings, recorder: Recorder, dialect: Dialect, is_side_call: bool, plan: Plan | None
    ) -> None:
        self._settings, self._recorder, self._dialect, self._is_side_call = settings, recorder, dialect, is_side_call
        self._plan = plan
        self._reader = ReplyReader(settings.engine, dialect.request, route_shape=settings.layers_and_experts)
        try:
            self._body = orjson.dumps(dialect.request | plan.added if plan else dialect.request)
        except orjson.JSONEncodeError as error:
            raise Invalid("malformed_body", f"the body cannot be passed on ({error}); nest it less deeply") from None
        self._relay: Relay | None = None
        self._refusal: RollstitchError | None = None
        self._was_read = self._has_begun = self._is_complete = self._agent_left = False
        self._over = asyncio.Event()  # the engine has nobody left to generate for

    async def run(self, engine: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, scope = send, with_json_body(scope, self._body)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            try:
                await engine(scope, self._to_engine, self._from_engine)
            except asyncio.CancelledError:
                if self._was_read and self._refusal is None:  # even a begin that is under way will be stored
                    self._recorder.cancel_later("the server stopped the call")
                raise
            except Exception:
                if self._refusal is None and not self._agent_left:
                    await self._cancel("the engine raised an error")
                    raise
            await self._finish(scope)
        finally:
            watcher.cancel()

    async def _watch(self, receive: Receive) -> None:
        await until_disconnect(receive)
        self._agent_left = True
        self._over.set()

    async def _to_engine(self) -> Message:
        # `begin` waits for the engine to ask for the body. So one that fails its API-key check records nothing.
        if not self._was_read:
            self._was_read = True
            try:
                await self._recorder.begin()
                self._has_begun = True
            except RollstitchError as error:
                self._refusal = error
                self._over.set()
            if not self._over.is_set():
                return {"type": "http.request", "body": self._body, "more_body": False}
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _from_engine(self, message: Message) -> None:
        if self._over.is_set():
            return
        if message["type"] == "http.response.start":
            added = [(b"x-model-call-id", self._recorder.call_id.encode())] if self._has_begun else []
            self._relay = relay_for(message, self._dialect, self._reader, self._send, added)
            await self._relay.open()
        elif message["type"] == "http.response.body" and self._relay is not None:
            is_last = not message.get("more_body")
            if live := self._relay.add(message.get("body", b""), is_last):
                await self._send({"type": "http.response.body", "body": live, "more_body": True})
            if is_last:
                self._is_complete = True
                self._over.set()

    async def _finish(self, scope: Scope) -> None:
        if self._refusal is not None:
            await refuse(self._send, self._refusal)
        elif self._agent_left:
            await self._cancel(_DISCONNECTED)
        elif self._relay is None or not self._is_complete:
            await self._cancel("the engine's reply broke off")  # the server then fails the connection
        else:
            await self._record(self._relay, scope)
            if self._agent_left:
                await self._cancel(_DISCONNECTED)
            else:
                await self._relay.release()

    async def _record(self, relay: Relay, scope: Scope) -> None:
        if relay.status != 200:
            await self._cancel(f"the engine answered {relay.status}")
            return
        try:
            captures = self._captures(relay, scope)
        except EngineFailed as failure:
            await self._cancel(failure.detail)
        except Uncapturable as refusal:
            await self._recorder.lose(relay.fault or refusal.detail)
        else:
            await self._recorder.capture(captures)

    def _captures(self, relay: Relay, scope: Scope) -> list[dict[str, Any]]:
        settings, address = self._settings, self._recorder.address
        captures = self._reader.captures(
            address.rollout_id,
            self._recorder.call_id,
            attempt=address.attempt,
            side_call=self._is_side_call or None,
            created_at=time.time(),
            source=settings.source or scope.get(SOURCE) or _own_address(scope),
            logprobs_mode=settings.stated_logprobs_mode,
        )
        if relay.fault is not None:
            raise Uncapturable(relay.fault)
        if self._plan is not None:
            self._plan.mark(captures, self._reader.choices)
        # What the agent or the engine added on its own would be on some calls and not on others.
        unwanted = ["top_logprobs"] * (not self._dialect.has_heads)
        unwanted += ["routed_experts", "routed_experts_start"] * (not settings.routes)
        return [{name: value for name, value in capture.items() if name not in unwanted} for capture in captures]

    async def _cancel(self, reason: str) -> None:
        if self._has_begun:
            await self._recorder.cancel(reason)


def _own_address(scope: Scope) -> str:
    _, port = scope.get("server") or (None, None)
    return f"{socket.gethostname()}:{port}" if port else socket.gethostname()
