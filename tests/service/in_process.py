"""The service without its HTTP, for tests that stand between it and its store."""

import asyncio
import threading
from contextlib import asynccontextmanager

from rollstitch.service.decoding import Checker
from rollstitch.service.delivery import Judge
from rollstitch.service.ingest import Ingest
from rollstitch.service.limits import Limits
from rollstitch.service.service import Service
from rollstitch.store.protocol import Key, Seen

LIMITS = Limits(*[2**20] * 5)


@asynccontextmanager
async def service_on(store, cache_bytes=2**28):
    service = Service(store, Judge(LIMITS, None, None), 2, cache_bytes, 2**28)
    try:
        yield service
    finally:
        await service.writer.close()
        store.close()


async def push(service, run, *records):
    ingest = Ingest(service, run)
    await ingest.store(Checker(LIMITS, None).all(records))
    return ingest.report


class GatedStore:
    """The real store, whose commits wait while the gate is shut."""

    def __init__(self, store):
        self._store, self.gate, self.has_begun, self.failures = store, threading.Event(), threading.Event(), []
        self.gate.set()

    def __getattr__(self, name):
        return getattr(self._store, name)

    def commit(self, changes):
        self.has_begun.set()
        assert self.gate.wait(30)
        if self.failures:
            raise self.failures.pop()
        return self._store.commit(changes)

    async def held(self, work):
        """Starts the work, and returns its task once its commit waits."""
        self.gate.clear()
        self.has_begun.clear()
        task = asyncio.create_task(work)
        assert await asyncio.to_thread(self.has_begun.wait, 30)
        return task

    def stored(self):
        return self.read({Key("run", "r"): Seen()}, 0)[0]
