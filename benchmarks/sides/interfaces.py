"""One rollout through each interface that users call. Only `push` and `seal` are timed."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import msgpack
import numpy as np
import orjson

from benchmarks.checks import require
from benchmarks.workloads import Arrays
from rollstitch import AsyncClient, Client, assemble
from rollstitch.wire import arrays, encoding

MEDIA_TYPES = {encoding.MSGPACK: "msgpack", encoding.NDJSON: "NDJSON", encoding.JSON: "JSON"}
Records = list[dict[str, Any]]


class Side:
    name: str
    spells_prompts = False
    stores = True

    def prepare(self, records: Records) -> Any:
        return records

    def push(self, prepared: Any) -> None:
        raise NotImplementedError

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        raise NotImplementedError


class Offline(Side):
    name, stores = "`assemble`", False

    def push(self, prepared: Records) -> None:
        self._records = prepared

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        return assemble(self._records, mode=mode).samples


class Asynchronous(Side):
    """All of the rollout's pushes at once."""

    name = "`AsyncClient`"

    def __init__(self, stack: ExitStack, runner: asyncio.Runner, url: str) -> None:
        self._client, self._run = AsyncClient(url), runner.run
        stack.callback(lambda: runner.run(self._client.close()))

    def push(self, prepared: Records) -> None:
        async def at_once() -> None:
            await asyncio.gather(*map(self._client.push, prepared))

        self._run(at_once())

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        # Not as the task's result: Runner.run may take its repr, which for arrays is slow.
        found: list[Any] = []

        async def seal() -> None:
            found.extend((await self._client.seal(rollout_id, mode=mode)).samples)

        self._run(seal())
        return found


class Blocking(Side):
    def __init__(self, name: str, stack: ExitStack, url: str, as_lists: bool = False) -> None:
        self.name, self.spells_prompts = name, as_lists
        self._client = stack.enter_context(Client(url))

    def prepare(self, records: Records) -> Records:
        return orjson.loads(encoding.dumps(records)) if self.spells_prompts else records

    def push(self, prepared: Records) -> None:
        require(not self._client.push_many(prepared).rejected, "records were refused")

    def seal(self, rollout_id: str, mode: str) -> list[Any]:
        return self._client.seal(rollout_id, mode=mode).samples


class Http(Side):
    spells_prompts = True

    def __init__(self, stack: ExitStack, url: str, media_type: str) -> None:
        self.name, self._media_type = MEDIA_TYPES[media_type], media_type
        self._http = stack.enter_context(httpx.Client(base_url=url, timeout=None))

    def prepare(self, records: Records) -> bytes:
        if self._media_type == encoding.JSON:
            return encoding.dumps(records)
        return b"".join(encoding.dumps(record, self._media_type) for record in records)

    def push(self, prepared: bytes) -> None:
        self._http.post("/v1/captures", content=prepared, headers={"content-type": self._media_type}).raise_for_status()

    def seal(self, rollout_id: str, mode: str) -> list[Arrays]:
        binary = self._media_type == encoding.MSGPACK
        view, headers = {"mode": mode, "format": "samples"}, {"accept": encoding.MSGPACK if binary else encoding.JSON}
        reply = self._http.post(f"/v1/rollouts/{rollout_id}/seal", json=view, headers=headers)
        return _samples((msgpack.unpackb if binary else orjson.loads)(reply.content))


class CommandLine(Side):
    name, spells_prompts = "Command line", True

    def __init__(self, url: str, folder: Path) -> None:
        self._url, self._file = url, folder / "captures.jsonl"

    def prepare(self, records: Records) -> Path:
        self._file.write_bytes(b"".join(encoding.dumps(record, encoding.NDJSON) for record in records))
        return self._file

    def push(self, prepared: Path) -> None:
        self._run("push", str(prepared))

    def seal(self, rollout_id: str, mode: str) -> list[Arrays]:
        return _samples(orjson.loads(self._run("seal", rollout_id, "--mode", mode, "--output", "-")))

    def _run(self, *arguments: str) -> bytes:
        command = [sys.executable, "-m", "rollstitch", *arguments, "--url", self._url]
        return subprocess.run(command, check=True, capture_output=True).stdout


def _samples(trajectory: dict[str, Any]) -> list[Arrays]:
    def array(value: Any, dtype: type) -> np.ndarray:
        return arrays.decode(value) if isinstance(value, dict) else np.array(value, dtype)

    columns = {"token_ids": np.int32, "loss_mask": np.bool_, "logprobs": np.float32}
    return [
        Arrays(*(array(sample[name], dtype) for name, dtype in columns.items())) for sample in trajectory["samples"]
    ]
