"""The table of routes. One entry declares a route for the router and for the OpenAPI document alike."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from rollstitch.errors import BadRequest, RollstitchError
from rollstitch.records.replies import Problem
from rollstitch.server.http.access import TRAIN
from rollstitch.server.http.exchange import Exchange
from rollstitch.server.http.negotiation import DOCUMENTS
from rollstitch.wire import encoding

PROBLEM_TYPE = "application/problem+json"
Handler = Callable[[Exchange], Awaitable[Response]]
logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    handler: Handler
    scopes: tuple[str, ...]  # a caller needs one of them
    reply: Any = None
    body: Any = None
    query: type[BaseModel] | None = None
    takes: tuple[str, ...] = DOCUMENTS
    gives: tuple[str, ...] = DOCUMENTS

    async def endpoint(self, request: Request) -> Response:
        started = time.perf_counter()
        state = request.app.state
        try:
            state.access.check(request.headers, self.scopes)
            if self.path.startswith("/v1/"):
                state.admission.admit()
            response = await self.handler(Exchange(request, self.query, self.gives if self.reply else ()))
        except RollstitchError as error:
            response = problem(error)
        except ClientDisconnect:
            response = problem(BadRequest("disconnected", "the connection closed inside the body; send it again"))
        except Exception:
            logger.exception("a request failed", extra={"route": self.path})
            response = problem(RollstitchError("internal_error", "the server failed; its log has the cause"))
        finally:
            state.admission.release(request)
        meters, name = state.service.meters, f"{self.method} {self.path}"
        meters.request_seconds.labels(name).observe(time.perf_counter() - started)
        meters.requests.labels(name, response.status_code).inc()
        return response


class Routes(list[Route]):
    def add(
        self, method: str, path: str, scopes: tuple[str, ...] = TRAIN, **declaration: Any
    ) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, path, handler, scopes, **declaration))
            return handler

        return register


def problem_of(status: int, code: str, detail: str) -> Problem:
    # Python's phrases for these two change between versions.
    title = {413: "Content Too Large", 422: "Unprocessable Content"}.get(status) or HTTPStatus(status).phrase
    return Problem(title, status, code, detail.encode(errors="replace").decode())


def problem(error: RollstitchError) -> Response:
    headers = {"Retry-After": "1"} if error.status in (429, 503, 507) else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    document = encoding.dumps(problem_of(error.status, error.code, error.detail))
    return Response(document, error.status, headers, PROBLEM_TYPE)
