"""Captures the model calls that an engine gets under a rollout's URL. Every other request passes untouched.

    vllm serve MODEL --middleware rollstitch.capture.middleware.CaptureMiddleware

The app inside sees its own paths, so its API-key check guards a rollout's URL as it does any other.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollstitch.capture.address import ADDRESS, Address, address_in
from rollstitch.capture.apis import Api, api_at
from rollstitch.capture.apis.history import History
from rollstitch.capture.asgi import JSON, header, read_json, refuse, respond, with_bearer_key
from rollstitch.capture.asking import Asker, Unanswered
from rollstitch.capture.call import Call
from rollstitch.capture.engines.coercion import coerced
from rollstitch.capture.engines.dialect import CHAT
from rollstitch.capture.engines.served import ENGINES, GENERATING_PATHS
from rollstitch.capture.fields import omitting
from rollstitch.capture.preparing import Preparer, Request, count_tokens
from rollstitch.capture.recorder import Clients, Recorder
from rollstitch.capture.settings import CaptureSettings
from rollstitch.capture.upstream import Upstream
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
        self._upstream_of = upstream_of or (lambda _: "")
        self._upstreams: defaultdict[str, Upstream] = defaultdict(partial(Upstream, upstream_of is not None))
        self._clients = Clients(self.settings, token)
        self._history = History(self._clients.of)
        self._preparer = Preparer(app, self.settings, self._clients)

    async def close(self) -> None:
        """The server's shutdown does this."""
        for upstream in self._upstreams.values():
            await upstream.close()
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
        root, call, api = scope.get("root_path", ""), None, api_at(CHAT)
        try:
            if address := address_in(scope["path"].removeprefix(root), self.settings.run):
                api = api_at(address.path)
                path, headers = root + api.engine_path, with_bearer_key(scope["headers"])
                scope = {**scope, "path": path, "raw_path": quote(path).encode(), "headers": headers, ADDRESS: address}
                # SGLang generates for a PUT too.
                if scope["method"] in ("POST", "PUT") and api.engine_path in GENERATING_PATHS:
                    is_side_call = _is_side_call(scope) or address.is_side
                    request = await self._read(address, api, scope, receive)
                    if api.only_counts:
                        await respond(send, 200, JSON, api.reply({"input_tokens": await self._count(request)}))
                        return
                    recorder = Recorder(self._clients, address, request.fields, is_side_call)
                    call = Call(self.settings, self._preparer, recorder, request)
        except RollstitchError as error:
            await refuse(send, api, error)
            return
        if call is None:
            await self.app(scope, receive, send)
        else:
            await call.run(self.app, receive, send)

    async def _read(self, address: Address, api: Api, scope: Scope, receive: Receive) -> Request:
        settings, dialects = self.settings, self._engine.dialects
        if api.engine_path not in dialects:
            detail = f"{address.path} gives no exact tokens on {settings.engine}; call {' or '.join(dialects)}"
            raise _NotCaptured("uncapturable_route", detail)
        asked = await read_json(scope, receive, settings.max_request_mb * 2**20)
        fields = coerced(await api.request(asked, address, self._history))
        return Request(address, api, scope, fields, self._upstreams[self._upstream_of(address)])

    async def _count(self, request: Request) -> int:
        """For no model by name: an agent's may not be served, and an engine has one tokenizer."""
        try:
            return await count_tokens(Asker(self.app, request.scope), self._engine, omitting(request.fields, "model"))
        except Unanswered as error:
            raise error_for(error.status, "count_failed", str(error)) from None


def _is_side_call(scope: Scope) -> bool:
    value = header(scope["headers"], b"x-side-call")
    if value not in _SIDE_CALL:
        raise Invalid("invalid_request", f"X-Side-Call is {shown(value)}; send true or false")
    return _SIDE_CALL[value]
