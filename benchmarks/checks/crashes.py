"""`kill -9` at random moments, while agents push, seal and retire. Nothing acknowledged may be missing.

server   the only server of an embedded store is killed
replica  one of two servers of a Redis store is killed
redis    Redis is killed, under two servers that stay up

An agent repeats a request until it is answered, and never after. Every rollout is read again at the end.
"""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Protocol

from benchmarks.harness import ours
from benchmarks.harness.report import Row, fault_row
from benchmarks.harness.rounds import Options
from benchmarks.harness.servers import replicas_of
from benchmarks.harness.workloads import Rollout, Workload, WrongResult, generate
from rollstitch import AsyncClient, Trajectory
from rollstitch.errors import Conflict, NotFound, Unavailable

SCENARIOS = ("server", "replica", "redis")
WORKLOAD = Workload("crashes", turns=6, first_prompt=512, generated=64, added=64, at_once=16)
FAULTS = ("records lost", "trajectories wrong", "trajectories changed", "retirements undone")
FIGURES = ("kills", "requests failed", "records acknowledged", "seals", "retirements")
_LONGEST_LIFE, _PAUSE, _PATIENCE = 0.1, 0.03, 120  # seconds


class Victim(Protocol):
    def kill(self) -> None: ...

    def start(self) -> None: ...


@dataclass(slots=True)
class Acknowledged:
    """What the service has promised about one rollout, all of whose calls it took."""

    rollout_id: str
    rollout: Rollout
    sealed: tuple[object, ...] | None = None
    is_retired: bool = False


class Trial:
    def __init__(self, clients: Sequence[AsyncClient], seed: int) -> None:
        self.figures = Counter[str]()
        self._clients, self._random = clients, random.Random(seed)
        self._rollouts = generate(WORKLOAD, seed)
        self._promises: list[Acknowledged] = []
        self._numbers = count()
        self._answered = {client: asyncio.Event() for client in clients}

    async def run(self, victims: Sequence[Victim], kills: int) -> None:
        async with asyncio.TaskGroup() as tasks:
            killing = tasks.create_task(self._kill(victims, kills))
            for _ in range(WORKLOAD.at_once):
                tasks.create_task(self._agent(killing))
        async with asyncio.TaskGroup() as tasks:
            for _ in range(WORKLOAD.at_once):
                tasks.create_task(self._audit())

    async def _kill(self, victims: Sequence[Victim], kills: int) -> None:
        for _ in range(kills):
            for answered in self._answered.values():  # so that each kill meets a service at work
                answered.clear()
            for answered in self._answered.values():
                await answered.wait()
            await asyncio.sleep(self._random.uniform(0, _LONGEST_LIFE))
            victim = self._random.choice(victims)
            await asyncio.to_thread(victim.kill)
            self.figures["kills"] += 1
            await asyncio.to_thread(victim.start)

    async def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        async with asyncio.timeout(_PATIENCE):
            while True:
                client = self._random.choice(self._clients)
                try:
                    answer = await getattr(client, method)(*arguments, **options)
                except Unavailable:
                    self.figures["requests failed"] += 1
                    await asyncio.sleep(self._random.uniform(_PAUSE, 3 * _PAUSE))
                else:
                    self._answered[client].set()
                    return answer

    async def _agent(self, killing: asyncio.Task[None]) -> None:
        """Leaves a third of its rollouts open and a third sealed, and retires the rest."""
        while not killing.done():
            number = next(self._numbers)
            promise = Acknowledged(f"r{number}", self._random.choice(self._rollouts))
            for call in promise.rollout.calls:
                await self._ask("push", call.record(promise.rollout_id))
                self.figures["records acknowledged"] += 1
            self._promises.append(promise)
            if number % 3:
                trajectory = await self._seal(promise)
                if number % 3 == 2:
                    (promise.is_retired,) = await self._ask("retire", trajectory)
                    self.figures["retirements" if promise.is_retired else "trajectories changed"] += 1

    async def _seal(self, promise: Acknowledged) -> Trajectory:
        trajectory = await self._ask("seal", promise.rollout_id, reward=self._random.random())
        promise.sealed = _identity(trajectory)
        self.figures["seals"] += 1
        held = {call.model_call_id for call in trajectory.calls}
        self.figures["records lost"] += sum(call.id not in held for call in promise.rollout.calls)
        self.figures["trajectories wrong"] += not _is_exact(promise.rollout, trajectory)
        return trajectory

    async def _audit(self) -> None:
        while self._promises:
            promise = self._promises.pop()
            if promise.sealed is None:
                await self._seal(promise)
                continue
            try:
                if promise.is_retired:
                    record = await self._ask("rollout", promise.rollout_id)
                    is_kept = (record.state, record.snapshot_id) == ("retired", promise.sealed[0])
                else:
                    again = await self._ask("trajectory", promise.rollout_id)
                    is_kept = _identity(again) == promise.sealed and _is_exact(promise.rollout, again)
            except (Conflict, NotFound):
                is_kept = False
            self.figures["retirements undone" if promise.is_retired else "trajectories changed"] += not is_kept


def _identity(trajectory: Trajectory) -> tuple[object, ...]:
    return trajectory.snapshot_id, trajectory.version, trajectory.reward


def _is_exact(rollout: Rollout, trajectory: Trajectory) -> bool:
    try:
        ours.check_trajectories([rollout], [trajectory])
    except WrongResult:
        return False
    return True


async def crash(scenario: str, directory: Path, kills: int, seed: int = 0) -> Counter[str]:
    with ExitStack() as stack:
        store, servers = str(directory), 1
        if scenario != "server":
            from benchmarks.harness.redis import one_server  # here, so that `server` runs without the redis extra

            redis = stack.enter_context(one_server(directory))
            store, servers = redis.url, 2
        async with replicas_of(store, servers) as (replicas, clients):
            trial = Trial(clients, seed)
            await trial.run([redis] if scenario == "redis" else replicas, kills)
    return trial.figures


async def crashes(options: Options) -> AsyncIterator[Row]:
    """200 kills each of a lone server, of a replica, and of Redis."""
    for scenario in SCENARIOS:
        figures = await crash(scenario, options.new_store(), options.scaled(200), options.seed)
        yield fault_row(f"killing `{scenario}`", figures, FIGURES, FAULTS)
