"""One rollout, from the manual's set-up to its seal, with the scripted engine where the manual has vLLM."""

import re
import socket
from collections import Counter
from contextlib import asynccontextmanager
from itertools import pairwise

from rollstitch import AsyncClient, training
from rollstitch.records.capture import Capture
from tests.agents.recipes import recipes
from tests.capture.support import serving
from tests.templates.engine import ScriptedVllm

TASK = "Count the pebbles."
(_, _VLLM), _SERVE, _CONFIGURE = recipes("Set up")
MODEL = re.search(r"vllm serve (\S+)", _VLLM)[1]
CONTEXT = int(re.search(r"--max-model-len (\d+)", _VLLM)[1])


class Rollout:
    def __init__(self, shell, engine, client):
        self.shell, self.engine, self.client = shell, engine, client

    async def play(self, heading, status=0):
        """Runs an agent's recipe, and seals. Returns what the agent printed."""
        (recipe,), (seal,) = recipes(heading), recipes("Seal")
        printed = await self.shell.run(*recipe, status)
        self.summary = await self.shell.run(*seal)
        self.trajectory = await self.client.trajectory("r1", mode="forest")
        records = (await self.client.captures("r1")).records
        captures = [record for record in records if isinstance(record, Capture)]
        self.outcomes = [capture.metadata["continuation"]["outcome"] for capture in captures]
        self.dispositions = Counter(call.disposition for call in self.trajectory.calls)
        return printed

    def assert_forest(self, *chains):
        """A sample ends where each chain of the engine's log does, and together they train each of its calls once."""
        assert self.trajectory.mask_reasons == []
        assert len(self.trajectory.samples) == len(chains), self.outcomes
        untrained, ends = {tuple(call.sequence): call for chain in chains for call in chain}, []
        for sample in self.trajectory.samples:
            ids = sample.token_ids.tolist()
            self.engine.assert_exact(sample, [untrained.pop(tuple(ids[: turn.end])) for turn in sample.turns])
            ends.append(ids)
        assert not untrained
        assert sorted(ends) == sorted(chain[-1].sequence for chain in chains)
        # A layout refuses the logprobs of another temperature, or of a tool that brings a grammar.
        training.padded_batch([self.trajectory], temperature=1.0)

    def assert_drifted(self, chain):
        """Left to the engine's own rendering, no call would have extended the one before."""
        for earlier, later in pairwise(chain):
            assert self.engine.rendering(later.request)[: len(earlier.sequence)] != earlier.sequence


@asynccontextmanager
async def rollout_of(shell, script, model="qwen3", context=CONTEXT):
    engine = ScriptedVllm(script, model, drifts=True, context=context, name=MODEL)
    with socket.create_server(("127.0.0.1", 8000)) as listener:
        async with serving(engine, listener), shell.started(*_SERVE) as service:
            assert b"listening on" in await service.stdout.readline()
            shell.variables |= {"ROLLOUT_URL": await shell.run(*_CONFIGURE), "TASK": TASK}
            async with AsyncClient("http://127.0.0.1:8470", run="exp-7") as client:
                yield Rollout(shell, engine, client)
    assert {call.request["model"] for call in engine.log} == {MODEL}
