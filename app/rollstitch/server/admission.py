"""Sheds load: past a number of queued jobs, or of buffered bytes, a request gets 429 and comes back later."""

from rollstitch.errors import Overloaded
from rollstitch.service.service import Service


class Admission:
    def __init__(self, service: Service, most_jobs: int, most_bytes: int) -> None:
        self._service, self._most_jobs, self._most_bytes = service, most_jobs, most_bytes
        self._held: dict[int, int] = {}  # by the request's id
        self.held_bytes = 0
        service.meters.buffered_bytes.set_function(lambda: self.held_bytes)

    def admit(self) -> None:
        # Jobs rather than requests: seals that only wait must not keep out the pushes that they wait for.
        if self._service.lane.depth + self._service.workers.depth >= self._most_jobs:
            raise Overloaded("overloaded", "the server's queue is full (--max-queue); send this again shortly")

    def hold(self, request: object, more: int) -> None:
        """The request that has held bytes longest is never turned away, so one always gets through."""
        self._held[id(request)] = self._held.get(id(request), 0) + more
        self.held_bytes += more
        if self.held_bytes > self._most_bytes and next(iter(self._held)) != id(request):
            raise Overloaded("overloaded", "the server's buffers are full (--max-buffer-mb); send this again shortly")

    def release(self, request: object) -> None:
        self.held_bytes -= self._held.pop(id(request), 0)
