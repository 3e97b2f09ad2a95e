"""Captures the model calls that an engine gets under a rollout's URL. Every other request passes untouched.

    vllm serve MODEL --middleware rollstitch.capture.middleware.CaptureMiddleware

The app inside sees its own paths, so its API-key check guards a rollout's URL as it does any other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollstitch.capture.address import ADDRESS, Address, address_in
from rollstitch.capture.apis import Api, api_at
from rollstitch.capture.apis.history import CACHED_BYTES, History, StoredResponses
from rollstitch.capture.asgi import JSON, header, read_json, refuse, respond, with_bearer_key
from rollstitch.capture.asking import Asker, Unanswered
from rollstitch.capture.call import Call
from rollstitch.capture.engines.coercion import coerced
from rollstitch.capture.engines.dialect import CHAT
from rollstitch.capture.engines.served import ENGINES, GENERATING_PATHS
from rollstitch.capture.fields import Json, omitting
from rollstitch.capture.meters import metered
from rollstitch.capture.preparing import Preparer, Request, count_tokens
from rollstitch.capture.prompts import Prompts
from rollstitch.capture.recorder import Clients, Recorder
from rollstitch.capture.settings import CaptureSettings
from rollstitch.capture.upstream import Upstreams
from rollstitch.errors import Invalid, RollstitchError, error_for, shown

_SIDE_CALL = {"": False, "0": False, "false": False, "1": True, "true": True}


class _NotCaptured(RollstitchError):
    status = 501


class CaptureMiddleware:
    """Takes the fields of `CaptureSettings` by name. They and ``token`` default to ``ROLLSTITCH_*`` variables.

    ``upstream_of`` is for an app that forwards calls to other processes, and names the one that gets a rollout's.
    """

    def __init__(
        self,
        app: ASGIApp,
        *,
        token: str | None = None,
        upstream_of: Callable[[Address], str] | None = None,
        **settings: Any,
    ) -> None:
        self.app = app
        self.settings = CaptureSettings(**settings)
        self._engine = ENGINES[self.settings.engine]
        self._upstreams = Upstreams(upstream_of)
        self._clients = Clients(self.settings, token)
        self._history = History(self._clients, StoredResponses, CACHED_BYTES)
        self._prompts = Prompts(self.settings.memory_mb * 2**20)
        self._preparer = Preparer(app, self.settings, self._clients)

    async def close(self) -> None:
        """The server's shutdown does this."""
        await self._upstreams.close()
        await self._clients.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, partial(self._close_at_shutdown, send))
        elif scope["type"] == "http":
            await self._serve(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    async def _close_at_shutdown(self, send: Send, message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown."):
            await self.close()
        await send(message)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        try:
            address = address_in(scope["path"].removeprefix(root), self.settings.run)
        except RollstitchError as error:
            await refuse(send, api_at(CHAT), error)
            return
        if address is None:
            await self.app(scope, receive, send)
            return
        api = api_at(address.path)
        path, headers = root + api.engine_path, with_bearer_key(scope["headers"])
        scope = {**scope, "path": path, "raw_path": quote(path).encode(), "headers": headers, ADDRESS: address}
        # SGLang generates for a PUT too.
        if scope["method"] not in ("POST", "PUT") or api.engine_path not in GENERATING_PATHS:
            await self.app(scope, receive, send)
        elif api.only_counts:
            await self._count(address, api, scope, receive, send)
        else:
            await self._capture(address, api, scope, receive, send)

    async def _capture(self, address: Address, api: Api, scope: Scope, receive: Receive, send: Send) -> None:
        with metered(address.path) as tally:
            try:
                is_side_call = _is_side_call(scope) or address.is_side
                fields = await self._read(address, api, scope, receive)
                recorder = Recorder(self._clients, address, api.as_asked(fields), is_side_call, tally)
                request = Request(address, api, scope, fields)
                call = Call(self.settings, self._preparer, recorder, request, self._upstreams, self._prompts)
            except RollstitchError as error:
                await refuse(send, api, error)
            else:
                await call.run(self.app, receive, send)

    async def _read(self, address: Address, api: Api, scope: Scope, receive: Receive) -> Json:
        settings, dialects = self.settings, self._engine.dialects
        if api.engine_path not in dialects:
            detail = f"{address.path} gives no exact tokens on {settings.engine}; call {' or '.join(dialects)}"
            raise _NotCaptured("uncapturable_route", detail)
        asked = await read_json(scope, receive, settings.max_request_mb * 2**20)
        return cast(Json, coerced(await api.request(asked, address, self._history)))

    async def _count(self, address: Address, api: Api, scope: Scope, receive: Receive, send: Send) -> None:
        """For no model by name: an agent's may not be served, and an engine has one tokenizer."""
        try:
            chat = omitting(await self._read(address, api, scope, receive), "model")
            count = await count_tokens(Asker(self.app, scope), self._engine, chat)
        except Unanswered as error:
            await refuse(send, api, error_for(error.status, "count_failed", str(error)))
        except RollstitchError as error:
            await refuse(send, api, error)
        else:
            await respond(send, 200, JSON, api.reply({"input_tokens": count}))


def _is_side_call(scope: Scope) -> bool:
    value = header(scope["headers"], b"x-side-call")
    if value not in _SIDE_CALL:
        raise Invalid("invalid_request", f"X-Side-Call is {shown(value)}; send true or false")
    return _SIDE_CALL[value]
