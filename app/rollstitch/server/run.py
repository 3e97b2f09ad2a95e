"""Opens the store and serves it until the process is told to stop."""

import logging
import socket
from types import FrameType

import orjson
from fastapi import FastAPI

from rollstitch.assembly.exclusion import check_searchable
from rollstitch.errors import Invalid
from rollstitch.records.requests import Facts
from rollstitch.records.validation import validated
from rollstitch.server.app import create_app
from rollstitch.server.http.access import Access
from rollstitch.server.listening import AnnouncingServer, listen, url_of
from rollstitch.server.logs import log_as_json
from rollstitch.server.settings import Settings
from rollstitch.server.tuning import tune_process
from rollstitch.service.delivery import Judge
from rollstitch.service.limits import Limits
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import UnusableStore
from rollstitch.text.tokenizer import Tokenizer
from rollstitch.wire.encoding import LARGEST_SOCKET_MESSAGE

_GRACE_SECONDS = 25
logger = logging.getLogger(__name__)


def serve(settings: Settings) -> None:
    """Raises `RollstitchError` if it cannot start."""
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
    server = _Server(create_app(settings, access, store, judge, tokenizer), url)
    tune_process()
    logger.info("started", extra={"url": url, "store_id": store.store_id})
    if settings.waive_durability:
        logger.warning("durability is waived, so acknowledged records may be lost")
    server.run([listener])
    logger.info("stopped")


class _Server(AnnouncingServer):
    def __init__(self, app: FastAPI, url: str) -> None:
        self._app = app
        super().__init__(
            "rollstitch",
            url,
            app,
            log_config=None,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ws_max_size=LARGEST_SOCKET_MESSAGE,
            ws_per_message_deflate=False,
        )

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A first signal lets requests finish, and the process ends with 0. A second does not wait."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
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
