"""Captures the model calls that an engine gets under a rollout's URL. Every other request passes untouched.

    vllm serve MODEL --middleware rollstitch.capture.middleware.CaptureMiddleware

The app inside sees its own paths, so its API-key check guards a rollout's URL as it does any other.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollstitch.capture.address import ADDRESS, Address, address_in
from rollstitch.capture.asgi import header, read_json, refuse
from rollstitch.capture.asking import Asker
from rollstitch.capture.call import Call
from rollstitch.capture.continuation import Continuer
from rollstitch.capture.dialects import DIALECTS, GENERATING_ROUTES
from rollstitch.capture.engines.coercion import coerced
from rollstitch.capture.engines.grammar import ToolUse
from rollstitch.capture.profiles import Kind, Prober, Upstream
from rollstitch.capture.recorder import Clients, Recorder
from rollstitch.capture.settings import CaptureSettings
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
        self._upstream_of = upstream_of or (lambda _: "")
        self._upstreams: defaultdict[str, Upstream] = defaultdict(partial(Upstream, upstream_of is not None))
        self._clients = Clients(self.settings, token)
        self._continuer = Continuer(app, self.settings.engine, self._clients)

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
        root, call = scope.get("root_path", ""), None
        try:
            if address := address_in(scope["path"].removeprefix(root), self.settings.run):
                path = root + address.route
                scope = {**scope, "path": path, "raw_path": quote(path).encode(), ADDRESS: address}
                # SGLang generates for a PUT too.
                if scope["method"] in ("POST", "PUT") and address.route in GENERATING_ROUTES:
                    call = await self._call_for(address, scope, receive)
        except ClientDisconnect:
            return
        except RollstitchError as error:
            await refuse(send, error)
            return
        await (self.app(scope, receive, send) if call is None else call.run(self.app, scope, receive, send))

    async def _call_for(self, address: Address, scope: Scope, receive: Receive) -> Call:
        dialects = DIALECTS[self.settings.engine]
        if address.route not in dialects:
            detail = f"{address.route} gives no exact tokens on {self.settings.engine}; call {' or '.join(dialects)}"
            raise _NotCaptured("uncapturable_route", detail)
        side_call = header(scope["headers"], b"x-side-call")
        if side_call not in _SIDE_CALL:
            raise Invalid("invalid_request", f"X-Side-Call is {shown(side_call)}; send true or false")
        request = coerced(await read_json(scope, receive, self.settings.max_request_mb * 2**20))
        dialect = dialects[address.route](request, self.settings)
        is_side_call, plan = _SIDE_CALL[side_call], None
        if self.settings.continuation == "exact" and address.route == "/v1/chat/completions":
            plan = await self._continuer.plan(address, scope, request, is_side_call)
        upstream, model = self._upstreams[self._upstream_of(address)], request.get("model")
        kind = Kind(address.route, model if isinstance(model, str) else None, ToolUse.of(request))
        profile = await upstream.profile(kind, lambda: Prober(Asker(self.app, scope), self.settings, kind).profile())
        dialect.state_sampling(profile.defaults)
        return Call(self.settings, Recorder(self._clients, address, is_side_call), dialect, plan, upstream, profile)
