"""A request's body in pieces, inflated if need be, and never more of it than a limit allows."""

import asyncio
import gzip
import zlib
from collections.abc import AsyncIterator
from tempfile import SpooledTemporaryFile
from typing import IO

from starlette.requests import ClientDisconnect, Request

from rollstitch.errors import BadRequest, NoRoom, Stalled, TooLarge
from rollstitch.service.workers import Workers
from rollstitch.wire.encoding import check_content_encoding

PIECE_BYTES = 4 * 2**20
_STALLED_SECONDS = 120
Piece = tuple[bytes, bool]  # with whether it is the last


def pieces(request: Request, limit: int, workers: Workers) -> AsyncIterator[Piece]:
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    check_content_encoding(encoding)
    return _received(request, limit) if encoding == "identity" else _inflated(request, limit, workers)


def _too_large(limit: int) -> TooLarge:
    return TooLarge("body_too_large", f"the body holds more than {limit} bytes; send it in several requests")


async def _received(request: Request, limit: int) -> AsyncIterator[Piece]:
    """A body of known length is gathered, to share commits. Any other may be live, and is passed on as it comes."""
    length = request.headers.get("content-length")
    if length is not None and int(length) > limit:
        raise _too_large(limit)
    parts: list[bytes] = []
    total = passed_on = 0
    while True:
        try:
            async with asyncio.timeout(_STALLED_SECONDS if total and length else None):
                message = await request.receive()
        except TimeoutError:
            raise Stalled("body_stalled", "the rest of the body did not arrive; send it again") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        total += len(parts[-1])
        if total > limit:
            raise _too_large(limit)
        request.app.state.admission.hold(request, len(parts[-1]))
        last = not message.get("more_body", False)
        if last or length is None or total - passed_on >= PIECE_BYTES:
            piece, parts, passed_on = b"".join(parts), [], total
            yield piece, last
        if last:
            return


async def _inflated(request: Request, limit: int, workers: Workers) -> AsyncIterator[Piece]:
    # gzip's checksum comes last, and damage before it can read as other tokens. So nothing is used until it passes.
    admission = request.app.state.admission
    with SpooledTemporaryFile(max_size=PIECE_BYTES) as spool:
        async for piece, _ in _received(request, limit):
            await workers.run(_spool, spool, piece)
            admission.release(request)
        remaining = await workers.run(_inflated_size, spool, limit)
        spool.seek(0)
        with gzip.GzipFile(fileobj=spool, mode="rb") as stream:
            while remaining > PIECE_BYTES:
                remaining -= PIECE_BYTES
                admission.hold(request, PIECE_BYTES)
                yield await workers.run(stream.read, PIECE_BYTES), False
            yield await workers.run(stream.read), True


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
    if size > limit:
        raise _too_large(limit)
    return size
