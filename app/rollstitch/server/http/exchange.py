"""One request and its reply: reads the run, the query and the body, and writes what the caller accepts."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import Any, TypeVar, get_origin
from urllib.parse import parse_qsl

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from rollstitch.errors import Invalid
from rollstitch.records.fields import DEFAULT_RUN, checked_id
from rollstitch.records.validation import Model, validated
from rollstitch.server.http import negotiation
from rollstitch.server.settings import MIB, Settings
from rollstitch.service.service import Service
from rollstitch.store.protocol import Key
from rollstitch.text.tokenizer import Tokenizer
from rollstitch.wire import body, encoding
from rollstitch.wire.encoding import Chunk
from rollstitch.wire.parsing import parse_document

Result = TypeVar("Result")
_INLINE_BYTES = 32 * 2**10  # less than this is decoded sooner than a thread could be woken for it
_CHUNK_BYTES = 2 * 2**20


class Exchange:
    def __init__(self, request: Request, query_model: type[BaseModel] | None, offered: tuple[str, ...]) -> None:
        self.request = request
        self.service: Service = request.app.state.service
        self.settings: Settings = request.app.state.settings
        self.tokenizer: Tokenizer | None = request.app.state.tokenizer
        self.content_type = request.headers.get("content-type", "")
        accept = request.headers.get("accept", "")
        self.reply_type = negotiation.reply_type(accept, self.content_type, offered) if offered else encoding.JSON
        self._query = _parse_query(request.scope["query_string"], query_model)
        self.run = checked_id("run", self._query.pop("run", DEFAULT_RUN))
        if self._query and query_model is None:
            name = next(iter(self._query))[:80]
            raise Invalid("invalid_request", f"{name} is not a query parameter of this route; only run is")

    @property
    def key(self) -> Key:
        return Key(self.run, checked_id("the URL's rollout id", self.request.path_params["rollout_id"]))

    def query(self, model: type[Model]) -> Model:
        return validated(model, self._query, from_text=True)

    async def document(self, model: type[Model]) -> Model:
        return await self.read(lambda value: validated(model, value))

    async def read(self, validate: Callable[[Any], Result]) -> Result:
        """The body as one value. An empty one counts as an empty object."""
        pieces = body.pieces(self.request, self.settings.max_record_mb * MIB, self.service.workers)
        data = b"".join([piece async for piece, _ in pieces])
        if not data:
            return validate({})
        media_type = negotiation.body_type(self.content_type, negotiation.DOCUMENTS)

        def decode() -> Result:
            return validate(parse_document(data, media_type))

        return decode() if len(data) < _INLINE_BYTES else await self.service.workers.run(decode)

    def reply(self, value: Any, status: int = 200) -> Response:
        """For a value that is small."""
        return Response(encoding.dumps(value, self.reply_type), status, media_type=self.reply_type)

    async def stream(self, make: Callable[[], Any]) -> Response:
        """For a value that takes work to make, or to write."""

        def chunks() -> Iterator[Chunk]:
            yield from encoding.chunks(make(), self.reply_type)

        return await self.stream_chunks(chunks())

    async def stream_chunks(
        self, chunks: Iterator[Chunk], headers: Mapping[str, str] | None = None, media_type: str | None = None
    ) -> Response:
        workers, media_type = self.service.workers, media_type or self.reply_type
        # The first stretch is made before the status is sent, so most failures still get a problem document.
        first, is_all = await workers.run(_gather, chunks)
        if is_all:
            return Response(first, headers=headers, media_type=media_type)

        async def stretches(stretch: bytes) -> AsyncIterator[bytes]:
            is_last = False
            while not is_last:
                yield stretch
                stretch, is_last = await workers.run(_gather, chunks)
            yield stretch

        return StreamingResponse(stretches(first), headers=headers, media_type=media_type)


def _gather(chunks: Iterator[Chunk]) -> tuple[bytes, bool]:
    parts, size = [], 0
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if size >= _CHUNK_BYTES:
            return b"".join(parts), False
    return b"".join(parts), True


def _parse_query(text: bytes, model: type[BaseModel] | None) -> dict[str, Any]:
    """A list may be repeated, or joined by commas."""
    query: dict[str, Any] = {}
    for name, value in parse_qsl(text.decode("latin-1"), keep_blank_values=True):
        if model is not None and name in model.model_fields and _is_list(model.model_fields[name].annotation):
            query.setdefault(name, []).extend(filter(None, value.split(",")))
        elif query.setdefault(name, value) != value:
            raise Invalid("invalid_request", f"{name[:80]} is given twice, with different values; give it once")
    return query


def _is_list(annotation: Any) -> bool:
    return any(get_origin(kind) is list for kind in (annotation, *getattr(annotation, "__args__", ())))
