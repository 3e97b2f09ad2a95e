"""The least that a durable service on this stack can do: append and sync what arrives, send bytes back.

Run as `python -m benchmarks.floor_server LOG_FILE`. It listens on a free loopback port and prints its URL.
"""

import os
import socket
import sys
from functools import cache
from pathlib import Path
from typing import BinaryIO

import uvicorn
from fastapi import FastAPI, Request, Response


def create_app(log: BinaryIO) -> FastAPI:
    app = FastAPI()
    reply_of = cache(os.urandom)

    @app.post("/{reply_bytes}")
    async def exchange(request: Request, reply_bytes: int) -> Response:
        log.write(await request.body())
        log.flush()
        os.fsync(log.fileno())
        return Response(reply_of(reply_bytes))

    return app


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener, Path(sys.argv[1]).open("ab") as log:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        uvicorn.Server(uvicorn.Config(create_app(log), log_level="warning", timeout_keep_alive=600)).run([listener])
