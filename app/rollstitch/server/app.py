"""Puts the routes, the service and a store together as one FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute

from rollstitch.errors import MethodNotAllowed, NotFound
from rollstitch.server import openapi
from rollstitch.server.admission import Admission
from rollstitch.server.http.access import Access
from rollstitch.server.http.routing import problem
from rollstitch.server.routes import health as health_routes
from rollstitch.server.routes.page import page_files
from rollstitch.server.routes.push_socket import push_socket
from rollstitch.server.settings import MIB, Settings
from rollstitch.server.table import ROUTES
from rollstitch.service.lane import ROUNDS_AT_ONCE
from rollstitch.service.retention import expire_old_rollouts
from rollstitch.service.seal import Sealer
from rollstitch.service.service import Service
from rollstitch.store.protocol import Store
from rollstitch.text.tokenizer import Tokenizer


def create_app(
    settings: Settings, access: Access, store: Store, sealer: Sealer, tokenizer: Tokenizer | None
) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # More threads than the workers can take, so that the lane always has its own.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(settings.workers + ROUNDS_AT_ONCE))
        state = app.state
        state.settings, state.access, state.tokenizer = settings, access, tokenizer
        state.service = service = Service(store, sealer, settings.workers, settings.cache_mb * MIB)
        state.admission = Admission(service, settings.max_queue, settings.max_buffer_mb * MIB)
        state.probe = health_routes.Probe(service)
        chores = [asyncio.create_task(health_routes.watch_event_loop(service))]
        if settings.retention_hours:
            chores.append(asyncio.create_task(expire_old_rollouts(service, settings.retention_hours * 3600)))
        yield
        for chore in chores:
            chore.cancel()
        await service.lane.drained()
        store.close()

    # Plain routes, because bodies are negotiated and streamed, which FastAPI's own parameters cannot do.
    routes: list[BaseRoute] = [Route(route.path, route.endpoint, methods=[route.method]) for route in ROUTES]
    routes.append(WebSocketRoute("/v1/captures", push_socket))
    routes += page_files()
    app = FastAPIOffline(title="rollstitch", routes=routes, lifespan=lifespan, redoc_url=None, redirect_slashes=False)
    app.openapi = cache(partial(openapi.document, ROUTES))  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _no_such_route)
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    matching = (route for route in request.app.routes if isinstance(route, Route) and route.path_regex.match(path))
    allowed = sorted({method for route in matching for method in route.methods or ()})
    if not allowed:
        return problem(NotFound("route_not_found", "there is no such route; /openapi.json lists them"))
    response = problem(MethodNotAllowed("method_not_allowed", f"this route takes {', '.join(allowed)}"))
    response.headers["Allow"] = ", ".join(allowed)
    return response
