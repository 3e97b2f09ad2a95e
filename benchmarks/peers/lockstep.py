"""An engine and its agents in one place. No event is sent until every agent has the last, so each arrives alone."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from benchmarks.harness.servers import Server
from benchmarks.harness.workloads import require
from benchmarks.peers.engine import WORD, Exchange

_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
)
_REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
_LAST_EVENTS = 3  # the last token, the usage and the end mark, which the proxy holds until the call is stored


class Lockstep:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._calls: asyncio.Queue[asyncio.StreamWriter] = asyncio.Queue()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        async with await asyncio.start_server(self._take, "127.0.0.1", 0, backlog=4096) as server:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _take(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        await reader.readexactly(sum(map(int, re.findall(rb"content-length: (\d+)", head))))
        if head.startswith(b"get") or b"x-rollstitch-probe" in head:
            writer.write(_REFUSAL)
            writer.close()
        else:
            writer.write(_STREAM)
            self._calls.put_nowait(writer)

    async def cpu_seconds_a_token(self, proxy: Server, rollout_ids: list[str]) -> float:
        """Of the proxy, from when every stream is open until each is at its last token."""
        agents = [await self._call(proxy, rollout_id) for rollout_id in rollout_ids]
        streams = [await self._calls.get() for _ in agents]
        opening, *chunks = (b"%x\r\n%b\r\n" % (len(piece), piece) for piece in self._exchange.pieces)
        tokens, word = chunks[:-_LAST_EVENTS], f'"content":"{WORD}"'.encode()

        async def step(chunk: bytes, wanted: bytes, until: bytes = b"\n\n") -> None:
            for stream in streams:
                stream.write(chunk)
            for reader, _ in agents:
                require(wanted in await reader.readuntil(until), "an agent got another event than was sent")

        await step(opening, b"200 OK")
        started = proxy.cpu_seconds()
        for chunk in tokens:
            await step(chunk, word)
        seconds = proxy.cpu_seconds() - started
        await step(b"".join(chunks[-_LAST_EVENTS:]) + b"0\r\n\r\n", word, until=b"\r\n0\r\n\r\n")
        for writer in (*streams, *(writer for _, writer in agents)):
            writer.close()
        return seconds / (len(tokens) * len(agents))

    async def _call(self, proxy: Server, rollout_id: str) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", int(proxy.url.rpartition(":")[2]))
        body, path = self._exchange.request, f"/rollouts/{rollout_id}/v1/chat/completions"
        writer.write(f"POST {path} HTTP/1.1\r\nhost: proxy\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
        return reader, writer
