"""The least that a proxy on this stack can do: pass the bytes on, unread."""

import asyncio
import sys
from functools import cache

import aiohttp

from benchmarks.harness.servers import serve_app
from rollstitch.server.tuning import tune_process


@cache
def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(sys.argv[1], connector=aiohttp.TCPConnector(limit=0))


async def relay(scope, receive, send) -> None:
    body, has_more = b"", True
    while has_more:
        message = await receive()
        body, has_more = body + message["body"], message["more_body"]
    async with _session().post(scope["path"], data=body) as reply:
        await send({"type": "http.response.start", "status": reply.status})
        while piece := await reply.content.readany():
            await asyncio.sleep(0)  # as the proxy does: all streams read, then all write
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})


if __name__ == "__main__":
    tune_process()
    serve_app(relay)
