"""Requests to one run of one service: msgpack both ways, problem documents as errors, and retries."""

import asyncio
import os
import random
import ssl
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import httpcore
import httpx
import msgpack
import orjson

from rollstitch.client.per_loop import PerLoop
from rollstitch.client.proxies import proxy_for
from rollstitch.errors import RollstitchError, Unavailable, error_for
from rollstitch.records.fields import DEFAULT_RUN, checked_id
from rollstitch.wire import encoding

DEFAULT_URL = "http://127.0.0.1:8470"
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
_AT_ONCE = 32

# httpx has no setting for this ceiling on one read. At its 64 KiB, a large reply takes twice as long.
httpcore.AsyncHTTP11Connection.READ_NUM_BYTES = 2**20


class _Retry(Exception):
    def __init__(self, error: RollstitchError, after: float = 0) -> None:
        super().__init__(str(error))
        self.error, self.after = error, after


class Connection:
    def __init__(
        self, url: str | None, run: str | None, token: str | None, timeout: float, retry_seconds: float
    ) -> None:
        if url is None:
            url = os.environ.get("ROLLSTITCH_URL") or DEFAULT_URL
        if run is None:
            run = os.environ.get("ROLLSTITCH_RUN") or DEFAULT_RUN
        token = token or os.environ.get("ROLLSTITCH_TOKEN")
        self.url, self.run = url.rstrip("/"), checked_id("run", run)
        self.timeout, self._retry_seconds = timeout, retry_seconds
        self.credentials = {"authorization": f"Bearer {token}"} if token else {}
        self.push_url = httpx.URL(f"{self.url}/v1/captures", params={"run": run})
        self._headers = {"content-type": encoding.MSGPACK, "accept": encoding.MSGPACK} | self.credentials
        # Loading certificates takes longer than a whole command against a plain server. With none, TLS just fails.
        verify = self.push_url.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=_AT_ONCE, keepalive_expiry=60)
        self.proxy = proxy_for(self.push_url)
        transport = partial(httpx.AsyncHTTPTransport, limits=limits, verify=verify, proxy=self.proxy)
        self._http = PerLoop(lambda: httpx.AsyncClient(transport=transport()))
        # Requests queue here, because httpx walks its whole queue at every turn. And they queue by kind, so that
        # seals which wait for calls cannot keep those calls from being pushed.
        self._turns = PerLoop[dict[str, asyncio.Semaphore]](lambda: defaultdict(lambda: asyncio.Semaphore(_AT_ONCE)))

    async def close(self) -> None:
        if http := self._http.take():
            await http.aclose()

    async def call(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        content = None if body is None else encoding.pack(body)
        return msgpack.unpackb((await self.send(method, path, content, **options)).content)

    async def push(self, content: bytes) -> Any:
        return msgpack.unpackb((await self._send("POST", self.push_url, content)).content)

    async def send(
        self,
        method: str,
        path: str,
        content: bytes | None = None,
        query: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> httpx.Response:
        params = {name: value for name, value in (query or {}).items() if value is not None}
        url = httpx.URL(f"{self.url}{path}?run={self.run}")  # ids need no escaping
        return await self._send(method, url.copy_merge_params(params) if params else url, content, **options)

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        content: bytes | None,
        held_seconds: float = 0,
        is_repeatable: bool = True,
        is_streamed: bool = False,
    ) -> httpx.Response:
        """``held_seconds`` is how long the server may hold the request on purpose. A streamed reply must be closed."""
        seconds = {"connect": 10.0, "read": self.timeout + held_seconds, "write": self.timeout, "pool": None}
        request = httpx.Request(method, url, headers=self._headers, content=content, extensions={"timeout": seconds})
        turn = self._turns.get()["push" if url is self.push_url else "held" if held_seconds else "other"]
        deadline, pause = None, _FIRST_PAUSE
        while True:
            try:
                async with turn:
                    return await self._once(request, is_repeatable, is_streamed)
            except _Retry as retry:
                deadline = deadline or time.monotonic() + self._retry_seconds
                # With jitter, so that a crowd does not come back at once.
                wait = max(retry.after, pause) * random.uniform(1, 1.5)
                if time.monotonic() + wait > deadline:
                    raise retry.error from retry.__cause__
            await asyncio.sleep(wait)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _once(self, request: httpx.Request, is_repeatable: bool, is_streamed: bool) -> httpx.Response:
        try:
            response = await self._http.get().send(request, stream=is_streamed)
            if response.headers.get("content-type") != encoding.MSGPACK:
                await response.aread()
        except httpx.TransportError as cause:
            detail = (
                f"no answer from {self.url} ({str(cause) or type(cause).__name__}); is rollstitch serve running there?"
            )
            error = Unavailable("unreachable", detail)
            was_sent = not isinstance(cause, httpx.ConnectError | httpx.ConnectTimeout)
            if isinstance(cause, httpx.UnsupportedProtocol) or (was_sent and not is_repeatable):
                raise error from cause
            raise _Retry(error) from cause
        # A report of rejected records is an answer, whatever its status.
        if response.headers.get("content-type") == encoding.MSGPACK:
            return response
        problem = _problem_in(response)
        if isinstance(problem, Unavailable) and (is_repeatable or problem.status == 429):
            after = response.headers.get("retry-after", "")
            raise _Retry(problem, float(after) if after.isdecimal() else 0)
        raise problem


def _problem_in(response: httpx.Response) -> RollstitchError:
    try:
        problem = orjson.loads(response.content)
        return error_for(response.status_code, problem["code"], problem["detail"])
    except (ValueError, KeyError, TypeError):
        detail = (
            f"{response.url.copy_with(query=None)} answered {response.status_code}, not as rollstitch; check the URL"
        )
        return error_for(response.status_code, "unexpected_reply", detail)
