"""What the routes of one running server share."""

from dataclasses import dataclass

from rollstitch.errors import Overloaded
from rollstitch.server.http.access import Access
from rollstitch.server.settings import Settings
from rollstitch.service.service import Service, depth
from rollstitch.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class State:
    settings: Settings
    access: Access
    service: Service
    tokenizer: Tokenizer | None

    def admit(self, is_push: bool) -> None:
        """Sheds load. A push counts only what is ahead of it, so that no crowd of readers keeps it out."""
        service = self.service
        ahead = depth(service.decoders) if is_push else depth(service.workers, service.side_workers)
        if service.writer.depth + ahead >= self.settings.max_queue:
            raise Overloaded("overloaded", "the server's queue is full (--max-queue); send this again shortly")
