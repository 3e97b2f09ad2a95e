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
from rollstitch.capture.asgi import header, read_json, refuse
from rollstitch.capture.asking import Asker
from rollstitch.capture.call import Call
from rollstitch.capture.continuation import Continuer
from rollstitch.capture.engines.coercion import coerced
from rollstitch.capture.engines.dialect import CHAT, Wanted
from rollstitch.capture.engines.grammar import ToolUse
from rollstitch.capture.engines.prober import Prober
from rollstitch.capture.engines.profile import Kind
from rollstitch.capture.engines.served import ENGINES, GENERATING_PATHS
from rollstitch.capture.recorder import Clients, Recorder
from rollstitch.capture.settings import CaptureSettings
from rollstitch.capture.upstream import Upstream
from rollstitch.errors import Invalid, RollstitchError, shown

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
        is_live = self._engine.streams_live if self.settings.live_streams is None else self.settings.live_streams
        self._wanted = Wanted(self.settings.heads, self.settings.routes, is_live)
        self._upstream_of = upstream_of or (lambda _: "")
        self._upstreams: defaultdict[str, Upstream] = defaultdict(partial(Upstream, upstream_of is not None))
        self._clients = Clients(self.settings, token)
        self._history = History(self._clients.of)
        self._continuer = Continuer(app, self._engine, self._clients)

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
                path = root + api.engine_path
                scope = {**scope, "path": path, "raw_path": quote(path).encode(), ADDRESS: address}
                # SGLang generates for a PUT too.
                if scope["method"] in ("POST", "PUT") and api.engine_path in GENERATING_PATHS:
                    call = await self._call_for(address, api, scope, receive)
        except RollstitchError as error:
            await refuse(send, api, error)
            return
        if call is None:
            await self.app(scope, receive, send)
        else:
            await call.run(self.app, scope, receive, send)

    async def _call_for(self, address: Address, api: Api, scope: Scope, receive: Receive) -> Call:
        settings, dialects, path = self.settings, self._engine.dialects, api.engine_path
        if path not in dialects:
            detail = f"{address.path} gives no exact tokens on {settings.engine}; call {' or '.join(dialects)}"
            raise _NotCaptured("uncapturable_route", detail)
        is_side_call = _is_side_call(scope)
        asked = await read_json(scope, receive, settings.max_request_mb * 2**20)
        request = coerced(await api.request(asked, address, self._history))
        dialect, plan = dialects[path](request, self._wanted), None
        if settings.continuation == "exact" and path == CHAT:
            plan = await self._continuer.plan(address, scope, request, is_side_call)

        model = request.get("model")
        kind = Kind(path, model if isinstance(model, str) else None, ToolUse.of(request))
        prober = Prober(Asker(self.app, scope), settings.engine, dialects[path], kind)
        upstream = self._upstreams[self._upstream_of(address)]
        profile = await upstream.profile(kind, partial(prober.profile, self._engine.describe))
        dialect.state_sampling(profile.defaults)
        recorder = Recorder(self._clients, address, is_side_call, kind.model)
        return Call(settings, recorder, api, dialect, plan, upstream, profile)


def _is_side_call(scope: Scope) -> bool:
    value = header(scope["headers"], b"x-side-call")
    if value not in _SIDE_CALL:
        raise Invalid("invalid_request", f"X-Side-Call is {shown(value)}; send true or false")
    return _SIDE_CALL[value]
