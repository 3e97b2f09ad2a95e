"""A request's body, for the service and the middleware alike: inflated if need be, and never past a limit."""

import gzip
import zlib
from collections.abc import AsyncGenerator
from contextlib import aclosing
from tempfile import SpooledTemporaryFile
from typing import IO

from anyio.to_thread import run_sync
from starlette.datastructures import Headers
from starlette.types import Receive

from rollstitch.errors import BadRequest, NoRoom, TooLarge, UnsupportedMedia, shown

PIECE_BYTES = 4 * 2**20
Pieces = AsyncGenerator[tuple[bytes, bool], None]  # each with whether it is the last


class Disconnected(BadRequest):
    def __init__(self) -> None:
        super().__init__("disconnected", "the connection closed before the reply; send it again")


async def read_body(headers: Headers, receive: Receive, limit: int, flag: str) -> bytes:
    async with aclosing(body_pieces(headers, receive, limit, flag)) as pieces:
        return b"".join([piece async for piece, _ in pieces])


def body_pieces(headers: Headers, receive: Receive, limit: int, flag: str) -> Pieces:
    """``flag`` names the setting that raises the limit."""
    coding = headers.get("content-encoding", "identity").strip().lower()
    if coding not in ("identity", "gzip", "x-gzip"):
        raise UnsupportedMedia("unsupported_encoding", f"Content-Encoding is {shown(coding)}; send gzip or none")
    received = _received(headers.get("content-length"), receive, limit, flag)
    return received if coding == "identity" else _inflated(received, limit, flag)


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _check_size(size: int, limit: int, flag: str) -> None:
    if size > limit:
        raise TooLarge("body_too_large", f"the body holds more than {limit} bytes; send less at once, or raise {flag}")


async def _received(length: str | None, receive: Receive, limit: int, flag: str) -> Pieces:
    """A body of known length is gathered, to share commits. Any other may be live, and is passed on as it comes."""
    _check_size(int(length or 0), limit, flag)
    parts: list[bytes] = []
    total, passed_on, is_last = 0, 0, False
    while not is_last:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Disconnected
        parts.append(message.pop("body", b""))
        total, is_last = total + len(parts[-1]), not message.get("more_body")
        _check_size(total, limit, flag)
        if is_last or length is None or total - passed_on >= PIECE_BYTES:
            passed_on = total
            yield _emptied(parts), is_last


def _emptied(parts: list[bytes]) -> bytes:
    """So that a body which waits for its next piece does not keep its last."""
    piece = b"".join(parts)
    parts.clear()
    return piece


async def _inflated(received: Pieces, limit: int, flag: str) -> Pieces:
    # gzip's checksum comes last, and damage before it can read as other tokens. So nothing is used until it passes.
    with SpooledTemporaryFile(max_size=PIECE_BYTES) as spool:
        async for piece, _ in received:
            await run_sync(_spool, spool, piece)
        _check_size(size := await run_sync(_inflated_size, spool, limit), limit, flag)
        spool.seek(0)
        with gzip.GzipFile(fileobj=spool, mode="rb") as stream:
            for start in range(0, size or 1, PIECE_BYTES):
                yield await run_sync(stream.read, PIECE_BYTES), start + PIECE_BYTES >= size


def _spool(spool: IO[bytes], piece: bytes) -> None:
    try:
        spool.write(piece)
        spool.flush()
    except OSError as error:
        raise NoRoom("store_full", f"there is no room to check the gzip body ({error.strerror}); free some") from None


def _inflated_size(spool: IO[bytes], limit: int) -> int:
    spool.seek(0)
    try:
        with gzip.GzipFile(fileobj=spool, mode="rb") as stream:
            size = 0
            while size <= limit and (piece := stream.read(2**20)):
                size += len(piece)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BadRequest("malformed_body", f"the body is not whole gzip ({error}); send it again") from None
    return size
