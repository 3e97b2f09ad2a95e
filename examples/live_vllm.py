"""Runs multi-turn rollouts with the `openai` SDK against a real vLLM, and checks what they seal to.

The agent is ordinary but for its base URL. It also asks for token ids, only so that there is something to check.
"""

import argparse
import asyncio
import json
import os
import sys
import uuid
from dataclasses import dataclass

from openai import AsyncOpenAI

from rollstitch import AsyncClient

NUMBER = {"type": "integer", "enum": [2, 3]}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "strict": True,
        "parameters": {
            "type": "object",
            "properties": {"a": NUMBER, "b": NUMBER},
            "required": ["a", "b"],
            "additionalProperties": False,
        },
    },
}
# A model this small calls a tool only when it is made to.
CALL_ADD = {"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "add"}}, "max_tokens": 64}


@dataclass
class Turn:
    message: dict
    prompt: list[int]  # as the engine reported them
    generation: list[int]
    logprobs: list[float]


async def ask(agent: AsyncOpenAI, stream: bool, **request) -> Turn:
    request = {"max_tokens": 16, "temperature": 0, "logprobs": True, "extra_body": {"return_token_ids": True}} | request
    if stream:
        async with agent.chat.completions.stream(**request) as events:
            chunks = [event.chunk async for event in events if event.type == "chunk"]
            choice = events.current_completion_snapshot.choices[0]
        prompt = chunks[0].prompt_token_ids
        generation = [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", None) or ()]
    else:
        reply = await agent.chat.completions.create(**request)
        choice = reply.choices[0]
        prompt, generation = reply.prompt_token_ids, choice.token_ids
    message = {"role": "assistant", "content": choice.message.content or ""}
    if calls := choice.message.tool_calls:
        fields = {"id": True, "type": True, "function": {"name", "arguments"}}
        message["tool_calls"] = [call.model_dump(include=fields) for call in calls]
    return Turn(message, prompt, generation, [entry.logprob for entry in choice.logprobs.content])


async def converse(agent: AsyncOpenAI, model: str, stream: bool, with_tool: bool) -> list[Turn]:
    messages, turns = [], []

    async def say(message: dict, **options) -> dict:
        messages.append(message)
        turns.append(await ask(agent, stream, model=model, messages=messages, **options))
        messages.append(turns[-1].message)
        return turns[-1].message

    if with_tool:
        (call,) = (await say({"role": "user", "content": "What is 2 + 3?"}, **CALL_ADD))["tool_calls"]
        total = sum(json.loads(call["function"]["arguments"]).values())
        await say({"role": "tool", "tool_call_id": call["id"], "content": str(total)})
    else:
        await say({"role": "user", "content": "What is the capital of France?"})
        await say({"role": "user", "content": "And of Italy?"})
    await say({"role": "user", "content": "Thank you."})
    return turns


def is_exact(samples: list, turns: list[Turn]) -> bool:
    """Whether each turn trains once, behind the prompt and with the logprobs that the engine reported."""
    sealed = [
        (
            sample.token_ids[: turn.start].tolist(),
            sample.token_ids[turn.start : turn.end].tolist(),
            sample.logprobs[turn.start : turn.end].tolist(),
        )
        for sample in samples
        for turn in sample.turns
    ]
    trained = sum(int(sample.loss_mask.sum()) for sample in samples)
    reported = [(turn.prompt, turn.generation, turn.logprobs) for turn in turns]
    return sorted(sealed) == sorted(reported) and trained == sum(len(turn.generation) for turn in turns)


async def rollout(client: AsyncClient, engine_url: str, stream: bool, with_tool: bool) -> bool:
    rollout_id = uuid.uuid4().hex
    key = os.environ.get("OPENAI_API_KEY", "unused")
    async with AsyncOpenAI(base_url=client.base_url(engine_url, rollout_id), api_key=key) as agent:
        model = (await agent.models.list()).data[0].id
        turns = await converse(agent, model, stream, with_tool)
    # This model's template leaves tool calls out of the history, which breaks the chain. A forest keeps both parts.
    trajectory = await client.seal(rollout_id, reward=1.0, mode="forest" if with_tool else "single")
    exact = is_exact(trajectory.samples, turns)
    masked = ", ".join(reason.code for reason in trajectory.mask_reasons)
    print(
        f"{engine_url} {'streamed' if stream else 'plain':8} {'tool' if with_tool else 'chat'}: {len(turns)} calls, "
        f"{trajectory.metrics.generated_tokens_delivered} trained tokens, {len(trajectory.samples)} samples, "
        f"{'exact' if exact else f'masked ({masked})' if masked else 'DIFFERENT'}"
    )
    return exact


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", metavar="ENGINE_URL", help="a vLLM with the middleware, or a proxy")
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="the rollstitch service")
    flags = parser.parse_args()
    async with AsyncClient(flags.url, run="live-vllm") as client:
        results = [
            await rollout(client, engine_url, stream, with_tool)
            for engine_url in flags.engines
            for stream in (False, True)
            for with_tool in (False, True)
        ]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    asyncio.run(main())
