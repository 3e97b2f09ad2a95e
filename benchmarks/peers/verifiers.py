"""verifiers, in-process: its seal is the trace through msgpack and back, and the branch flattened to arrays.

Traces are built once, outside the timing: its push stays in memory, so no target compares ours with it.
Messages carry next to no text, which is the least that it can be given to move.
"""

import numpy as np
from verifiers.v1 import graph
from verifiers.v1.serve.delta import pack, unpack
from verifiers.v1.trace import WireTrace
from verifiers.v1.types import AssistantMessage, Message, Response, TurnTokens, UserMessage

from benchmarks.harness.rounds import Figures, Round, Stopwatch
from benchmarks.harness.workloads import Arrays, Rollout, check


def prepare(rollouts: list[Rollout]) -> Round:
    traces = [_trace(rollout) for rollout in rollouts]

    async def seal() -> Figures:
        watch = Stopwatch(len(rollouts))
        with watch.phase("seal"):
            delivered = [_seal(trace) for trace in traces]
        check("verifiers", rollouts, delivered)
        return watch.figures

    return seal


def _trace(rollout: Rollout) -> WireTrace:
    trace = WireTrace.model_validate({"task": {"type": "Task", "data": {}}, "agent": {"config": {}}})
    tokens = rollout.expected[0].token_ids.tolist()
    messages: list[Message] = []
    spans: list[tuple[int, int]] = []
    for call in rollout.calls:
        messages.append(UserMessage(content=call.id))
        spans.append((spans[-1][1] if spans else 0, len(call.prompt)))
        reply = AssistantMessage(content=call.id)
        turn_tokens = TurnTokens.model_construct(
            prompt_ids=tokens[: len(call.prompt)],
            completion_ids=call.generation.tolist(),
            completion_logprobs=call.logprobs.tolist(),
            message_spans=spans,
        )
        response = Response(id=call.id, created=0, model="", message=reply, finish_reason="stop", tokens=turn_tokens)
        graph.prepare_turn(trace, messages).commit(response)
        messages.append(reply)
        spans.append((len(call.prompt), call.end))
    return trace


def _seal(trace: WireTrace) -> list[Arrays]:
    received = WireTrace.model_validate(unpack(pack(trace.model_dump(mode="python"))))
    return [
        Arrays(
            np.array(branch.token_ids, dtype=np.int32),
            np.array(branch.sampled_mask, dtype=bool),
            np.array(branch.logprobs, dtype=np.float32),
        )
        for branch in received.branches
    ]
