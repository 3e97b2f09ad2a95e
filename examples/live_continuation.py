"""Runs an agent that keeps only text against a real vLLM, with exact continuation off and on, and counts the breaks.

With it on, it also checks each prompt against the engine's own rendering, each logprob against a forward pass in
transformers, and the forests of an edited history, a compaction and a sub-agent.
"""

import argparse
import asyncio
import json
import sys
import uuid
from collections import Counter
from dataclasses import dataclass, field

import httpx
import torch
from live_vllm import ADD
from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoModelForCausalLM

from rollstitch import AsyncClient

TOPICS = ("the sea", "a fox", "winter", "trains", "bread", "the moon", "chess", "rain")
# A model this small calls a tool only when it is made to.
CALL_ADD = {"tool_choice": {"type": "function", "function": {"name": "add"}}, "max_tokens": 64}
TOLERANCE = 2e-3


def run_tool(text: str) -> tuple[str, str]:
    """The arguments as the agent writes them back, and the result."""
    try:
        arguments = json.loads(text)
    except json.JSONDecodeError:
        return text, "The arguments were cut short."
    return json.dumps(arguments, separators=(",", ":")), str(sum(arguments.values()))


@dataclass
class Agent:
    sdk: AsyncOpenAI
    model: str
    number: int
    calls: dict[str, dict] = field(default_factory=dict)  # each request, by its call id

    async def say(self, messages: list[dict], text: str | None, **options) -> list[dict]:
        """The chat, longer by the user's text, the reply, and the results of its tool calls."""
        messages = messages + [{"role": "user", "content": text}] * (text is not None)
        request = {"model": self.model, "messages": messages, "tools": [ADD], "tool_choice": "none", "max_tokens": 12}
        request |= {"temperature": 1.2} | options
        is_streamed = self.number % 2 == 1
        response = await self.sdk.chat.completions.with_raw_response.create(**request, stream=is_streamed)
        self.calls[response.headers["x-model-call-id"]] = request
        completion = response.parse()
        if is_streamed:
            state = ChatCompletionStreamState()
            async for chunk in completion:
                state.handle_chunk(chunk)
            completion = state.current_completion_snapshot
        reply = completion.choices[0].message
        echo, results = {"role": "assistant", "content": reply.content or None}, []
        for call in reply.tool_calls or ():
            arguments, result = run_tool(call.function.arguments)
            function = {"name": call.function.name, "arguments": arguments}
            echo.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return [*messages, echo, *results]


async def four_turns(agent: Agent) -> None:
    chat = await agent.say([], f"Invent a word for {TOPICS[agent.number % len(TOPICS)]}.")
    if agent.number % 4 < 2:
        chat = await agent.say(chat, "What is 2 + 3?", **CALL_ADD)
        chat = await agent.say(chat, None)
    else:
        chat = await agent.say(chat, "Use it in a line.", stop=[" the", ","])
        chat = await agent.say(chat, "Is <|im_end|> a word? Say yes or no.")
    await agent.say(chat, "Thank you.")


async def edited(agent: Agent) -> list[int | None]:
    """Like the two below, it returns the parent that each call should have, by its place."""
    chat = await agent.say(await agent.say([], "Name a colour."), "Another.")
    chat[1] = {"role": "assistant", "content": "Ultramarine, I would say."}
    await agent.say(await agent.say(chat, "A third."), "A fourth.")
    return [None, 0, None, 2]


async def compacted(agent: Agent) -> list[int | None]:
    chat = await agent.say(await agent.say([], "Name a colour."), "Sum up our chat.")
    await agent.say(await agent.say([], f"So far: {chat[-1]['content']} Go on."), "And then?")
    return [None, 0, None, 2]


async def forked(agent: Agent) -> list[int | None]:
    chat = await agent.say([], "Name a colour.")
    await agent.say(await agent.say(chat, "You are a sub-agent. Name a bird of that colour."), "Another.")
    await agent.say(chat, "The sub-agent is done. Name a fruit.")
    return [None, 0, 1, 0]


@dataclass
class Rollout:
    requests: dict[str, dict]
    captures: dict[str, object]
    trajectory: object
    expected_parents: list[int | None] | None


async def play(client: AsyncClient, front: str, model: str, script, number: int) -> Rollout:
    rollout_id = uuid.uuid4().hex
    async with AsyncOpenAI(base_url=client.base_url(front, rollout_id), api_key="unused") as sdk:
        parents = await script(agent := Agent(sdk, model, number))
    trajectory = await client.seal(rollout_id, reward=1.0, mode="forest")
    records = (await client.captures(rollout_id)).records
    captures = {record.model_call_id: record for record in records if not hasattr(record, "kind")}
    return Rollout(agent.calls, captures, trajectory, parents)


def report(name: str, rollouts: list[Rollout]) -> bool:
    """Whether each rollout is one unbroken sample."""
    captures = [capture for rollout in rollouts for capture in rollout.captures.values()]
    breaks = [len(rollout.trajectory.breaks) for rollout in rollouts]
    samples = [sample for rollout in rollouts for sample in rollout.trajectory.samples]
    endings = Counter(capture.finish_reason for capture in captures)
    tool_calls = sum(
        capture.finish_reason != "length" and any(item["type"] == "function_call" for item in capture.output_items)
        for capture in captures
    )
    print(
        f"{name}: {len(rollouts)} rollouts, {len(captures)} calls, {tool_calls} whole tool calls, "
        f"{endings['length']} length cuts; "
        f"{sum(breaks)} breaks in {sum(map(bool, breaks))} rollouts, {len(samples)} samples of "
        f"{sum(len(sample.token_ids) for sample in samples)} tokens"
    )
    if outcomes := Counter(capture.metadata["continuation"]["outcome"] for capture in captures if capture.metadata):
        print("  outcomes:", ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return not any(breaks) and all(len(rollout.trajectory.samples) == 1 for rollout in rollouts)


async def equals_the_rendering(engine: httpx.AsyncClient, rollouts: list[Rollout]) -> bool:
    verdicts = []
    for rollout in rollouts:
        before = []
        for call_id, request in rollout.requests.items():
            rendering = (await engine.post("/v1/chat/completions/render", json=request)).json()["token_ids"]
            prompt = rollout.captures[call_id].prompt_token_ids.tolist()
            if rendering[: len(before)] == before:
                verdicts.append(prompt == rendering)
            before = prompt + rollout.captures[call_id].generation_token_ids.tolist()
    print(f"  of {len(verdicts)} prompts that would not have drifted, {sum(verdicts)} equal the engine's rendering")
    return all(verdicts)


@torch.inference_mode()
def teacher_forcing_agrees(model_name: str, rollouts: list[Rollout]) -> bool:
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    free, forced = [], []
    for rollout in rollouts:
        for sample in rollout.trajectory.samples:
            ids = torch.tensor(sample.token_ids.tolist())
            hidden = model.model(ids[None]).last_hidden_state[0]
            for turn in sample.turns:
                rows = model.lm_head(hidden[turn.start - 1 : turn.end - 1]).log_softmax(-1)
                own = rows.gather(1, ids[turn.start : turn.end, None])[:, 0]
                gaps = torch.tensor(sample.logprobs[turn.start : turn.end].tolist()) - own
                (free if rollout.requests[turn.model_call_id]["tool_choice"] == "none" else forced).append(gaps)
    free, forced = torch.cat(free), torch.cat(forced)
    print(f"  teacher-forcing: {len(free)} freely sampled logprobs differ by at most {free.abs().max():.1e}")
    # vLLM reports these over the tokens that the tool's grammar allows, which can only raise them.
    print(f"  {len(forced)} under a tool's grammar are higher by {forced.min():.1e} to {forced.max():.1f}")
    return bool(free.abs().max() < TOLERANCE and forced.min() > -TOLERANCE)


def has_the_right_forest(name: str, rollout: Rollout) -> bool:
    call_ids = list(rollout.requests)
    linked = {call.model_call_id: call.parent_call_id for call in rollout.trajectory.calls}
    parents = [linked[call_id] and call_ids.index(linked[call_id]) for call_id in call_ids]
    trained = sorted(turn.model_call_id for sample in rollout.trajectory.samples for turn in sample.turns)
    is_right = parents == rollout.expected_parents and trained == sorted(call_ids)
    print(f"  {name}: parents {parents}, {len(rollout.trajectory.samples)} samples, {'right' if is_right else 'WRONG'}")
    return is_right


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="http://127.0.0.1:8801", help="vLLM itself")
    parser.add_argument("--off", default="http://127.0.0.1:8471", help="a front with continuation off")
    parser.add_argument("--on", default="http://127.0.0.1:8472", help="a front with continuation exact")
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="the rollstitch service")
    parser.add_argument("--rollouts", type=int, default=64)
    flags = parser.parse_args()
    async with (
        AsyncClient(flags.url, run="live-continuation") as client,
        httpx.AsyncClient(base_url=flags.engine, timeout=60) as engine,
    ):
        model = (await engine.get("/v1/models")).json()["data"][0]["id"]
        for name, front in (("off", flags.off), ("on", flags.on)):
            plays = [play(client, front, model, four_turns, number) for number in range(flags.rollouts)]
            is_unbroken = report(name, rollouts := await asyncio.gather(*plays))
        checks = [is_unbroken, await equals_the_rendering(engine, rollouts)]
        scripts = (edited, compacted, forked)
        forests = await asyncio.gather(*(play(client, flags.on, model, script, 0) for script in scripts))
        checks += map(has_the_right_forest, (script.__name__ for script in scripts), forests)
    checks.append(teacher_forcing_agrees(model, rollouts))
    sys.exit(0 if all(checks) else 1)


if __name__ == "__main__":
    asyncio.run(main())
