"""Opens the store and serves it until the process is told to stop."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import nullcontext
from types import FrameType
from typing import TYPE_CHECKING

import orjson
from fastapi import FastAPI

from rollstitch.assembly.exclusion import check_searchable
from rollstitch.errors import Invalid
from rollstitch.records.requests import Facts
from rollstitch.records.validation import validated
from rollstitch.server.app import create_app
from rollstitch.server.http.access import Access
from rollstitch.server.listening import Server, announcer, listen, url_of
from rollstitch.server.logs import log_as_json
from rollstitch.server.settings import Settings
from rollstitch.server.tuning import tune_process
from rollstitch.service.delivery import Judge
from rollstitch.service.limits import Limits
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import UnusableStore
from rollstitch.text.tokenizer import Tokenizer
from rollstitch.wire.encoding import LARGEST_SOCKET_MESSAGE

if TYPE_CHECKING:
    from rollstitch.server.proxy_workers import Workers

_GRACE_SECONDS = 25
logger = logging.getLogger(__name__)


def serve(settings: Settings, proxy_for: "Callable[[str], Workers] | None" = None) -> None:
    """Raises `RollstitchError` if it cannot start. ``proxy_for`` takes the service's URL."""
    log_as_json(settings.log_level)
    access = Access(settings)
    tokenizer = Tokenizer.load(settings.tokenizer) if settings.tokenizer else None
    judge = _judge(settings, tokenizer)
    listener = listen(settings.host, settings.port)
    try:
        store = open_store(settings.store, settings.waive_durability)
    except UnusableStore as error:
        raise Invalid("unusable_store", str(error)) from None
    url = url_of(listener)
    app = create_app(settings, access, store, judge, tokenizer)
    tune_process()
    with proxy_for(url) if proxy_for else nullcontext() as proxy:
        logger.info("started", extra={"url": url, "store_id": store.store_id})
        if settings.waive_durability:
            logger.warning("durability is waived, so acknowledged records may be lost")
        _Server(app, url, proxy).run([listener])
    logger.info("stopped")


class _Server(Server):
    def __init__(self, app: FastAPI, url: str, proxy: "Workers | None") -> None:
        self._app, self._proxy = app, proxy
        super().__init__(
            app,
            announcer({"rollstitch": url} | ({"rollstitch proxy": proxy.url} if proxy else {})),
            _GRACE_SECONDS,
            log_config=None,
            ws_max_size=LARGEST_SOCKET_MESSAGE,
            ws_per_message_deflate=False,
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        if self._proxy and self.force_exit:
            self._proxy.kill()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._proxy:  # first, as its calls in flight have yet to be stored
            self._proxy.stop()
            await asyncio.to_thread(self._proxy.join)
        self._app.state.rollstitch.service.stop_waiting()
        await super().shutdown(sockets)


def _judge(settings: Settings, tokenizer: Tokenizer | None) -> Judge:
    try:
        defaults = validated(Facts, {"exclude": None if settings.exclude is None else orjson.loads(settings.exclude)})
    except orjson.JSONDecodeError as error:
        raise Invalid("invalid_setting", f"--exclude is not JSON ({error}); give an object, in single quotes") from None
    limits = Limits(**settings.model_dump(include=set(Limits.__slots__)))
    judge = Judge(limits, defaults.exclude, tokenizer.decode if tokenizer else None)
    check_searchable(defaults.exclude, judge.decode)
    return judge
