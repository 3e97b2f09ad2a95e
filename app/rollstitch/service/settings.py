"""Each run's settings. They are read again twice a second, so every server follows a change within one."""

import asyncio
from collections.abc import Mapping
from typing import Any

from rollstitch.errors import Conflict
from rollstitch.ledger import rows
from rollstitch.records.settings import RunSettings
from rollstitch.store.protocol import Store

_FRESH_SECONDS = 0.5


class StoredSettings:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._readings: dict[str, asyncio.Task[RunSettings]] = {}

    async def of(self, run: str) -> RunSettings:
        reading = self._readings.get(run)
        if reading is None or (reading.done() and reading.exception()):
            reading = self._readings[run] = asyncio.create_task(asyncio.to_thread(self._read, run))
            reading.get_loop().call_later(_FRESH_SECONDS, self._readings.pop, run, None)
        return await asyncio.shield(reading)

    async def change(self, run: str, settings: Mapping[str, Any]) -> None:
        """None turns one off."""
        stored = {name: None if value is None else rows.checksummed([value]) for name, value in settings.items()}
        await asyncio.to_thread(self._store.configure, run, stored)
        self._readings.pop(run, None)

    def _read(self, run: str) -> RunSettings:
        try:
            found = {name: rows.SETTING.named(rows.verified(row)) for name, row in self._store.settings(run).items()}
        except rows.Corrupt:
            raise Conflict("store_corrupt", "the run's settings fail their checksum; set each of them again") from None
        return RunSettings.model_construct(**{name: row["value"] for name, row in found.items()})
