"""Runs the `anthropic`, `openai` and `openai-agents` SDKs, plain and streamed, against a real vLLM.

Each asks two sums of a model that reasons and calls a tool. Every rollout must seal to one sample, whose logprobs a
forward pass in transformers reproduces. The agents are ordinary but for their base URL.
"""

import argparse
import asyncio
import json
import random
import sys
import uuid
from collections import Counter
from functools import partial

import agents
import torch
from anthropic import AsyncAnthropic
from live_logprobs import TOLERANCE, check
from openai import AsyncOpenAI
from transformers import AutoModelForCausalLM

from rollstitch import AsyncClient

MODEL = "policy"  # no engine serves this name; the run's settings replace it
NUMBER = {"type": "integer"}
SCHEMA = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}


def add(a: int, b: int) -> str:
    return str(a + b)


# Each agent asks its questions in one conversation, and yields the kind of every part of the replies that it got.


async def messages(sdk: AsyncAnthropic, questions: list[str], stream: bool):
    history = []
    request = {"model": MODEL, "max_tokens": 4096, "tools": [{"name": "add", "input_schema": SCHEMA}]}
    for content in questions:
        while content:
            history.append({"role": "user", "content": content})
            if stream:
                async with sdk.messages.stream(messages=history, **request) as events:
                    reply = await events.get_final_message()
            else:
                reply = await sdk.messages.create(messages=history, **request)
            history.append({"role": "assistant", "content": reply.content})
            content = []
            for block in reply.content:
                yield block.type
                if block.type == "tool_use":
                    content.append({"type": "tool_result", "tool_use_id": block.id, "content": add(**block.input)})


async def chat(sdk: AsyncOpenAI, questions: list[str], stream: bool):
    history = []
    request = {"model": MODEL, "tools": [{"type": "function", "function": {"name": "add", "parameters": SCHEMA}}]}
    for question in questions:
        news = [{"role": "user", "content": question}]
        while news:
            history += news
            if stream:
                async with sdk.chat.completions.stream(messages=history, **request) as events:
                    reply = (await events.get_final_completion()).choices[0].message
            else:
                reply = (await sdk.chat.completions.create(messages=history, **request)).choices[0].message
            history.append(reply)
            if getattr(reply, "reasoning", None):
                yield "reasoning"
            news = []
            for call in reply.tool_calls or ():
                yield "function_call"
                result = add(**json.loads(call.function.arguments))
                news.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def responses(sdk: AsyncOpenAI, questions: list[str], stream: bool, by_id: bool = False):
    history = []
    request = {"model": MODEL, "tools": [{"type": "function", "name": "add", "parameters": SCHEMA, "strict": False}]}
    for question in questions:
        news = [{"role": "user", "content": question}]
        while news:
            request["input"] = history + news
            if stream:
                async with sdk.responses.stream(**request) as events:
                    reply = await events.get_final_response()
            else:
                reply = await sdk.responses.create(**request)
            if by_id:
                request["previous_response_id"] = reply.id
            else:
                history += news + reply.output
            news = []
            for item in reply.output:
                yield item.type
                if item.type == "function_call":
                    result = add(**json.loads(item.arguments))
                    news.append({"type": "function_call_output", "call_id": item.call_id, "output": result})


async def runner(sdk: AsyncOpenAI, questions: list[str], stream: bool, api=agents.OpenAIResponsesModel):
    tool = agents.function_tool(add, strict_mode=False)  # a strict tool gets a grammar, which changes the logprobs
    agent, history = agents.Agent(name="adder", model=api(MODEL, sdk), tools=[tool]), []
    for question in questions:
        history.append({"role": "user", "content": question})
        if stream:
            result = agents.Runner.run_streamed(agent, history)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, history)
        history = result.to_input_list()
        for item in result.new_items:
            yield item.to_input_item()["type"]


AGENTS = {
    "anthropic": messages,
    "openai chat": chat,
    "openai responses": responses,
    "openai previous_response_id": partial(responses, by_id=True),
    "openai-agents responses": runner,
    "openai-agents chat": partial(runner, api=agents.OpenAIChatCompletionsModel),
}


async def rollout(client: AsyncClient, front: str, name: str, stream: bool):
    """Its trajectory, and how many parts of each kind the agent got."""
    rollout_id = uuid.uuid4().hex
    if name == "anthropic":
        sdk = AsyncAnthropic(base_url=client.base_url(front, rollout_id, sdk="anthropic"), api_key="unused")
    else:
        sdk = AsyncOpenAI(base_url=client.base_url(front, rollout_id), api_key="unused")
    questions = [f"What is {random.randrange(10)} + {random.randrange(10)}?" for _ in range(2)]
    async with sdk:
        parts = Counter([kind async for kind in AGENTS[name](sdk, questions, stream)])
    trajectory = await client.seal(rollout_id, reward=1.0, group_id=rollout_id)
    trajectory.advantage = 1.0
    return trajectory, parts


def report(model, title: str, trajectory, parts: Counter) -> bool:
    if trajectory.mask_sample:
        print(f"{title}: MASKED, {', '.join(reason.code for reason in trajectory.mask_reasons)}")
        return False
    (sample,), (differences, _) = trajectory.samples, check(model, trajectory)
    thoughts, tool_calls = parts["thinking"] + parts["reasoning"], parts["tool_use"] + parts["function_call"]
    spliced = sum(turn.metadata["continuation"]["outcome"] == "spliced" for turn in sample.turns)
    worst = max(differences, default=float("inf"))
    print(
        f"{title}: {len(sample.turns)} calls, {spliced} spliced, {thoughts} thoughts, {tool_calls} tool calls; "
        f"{sample.loss_mask.sum()} logprobs within {worst:.0e}"
    )
    return tool_calls > 0 and worst < TOLERANCE


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="+", metavar="ENGINE_URL", help="a vLLM with the middleware, or a proxy")
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="the rollstitch service")
    parser.add_argument("--model", default="smol-tools", help="the folder of teach_tools.py, as vLLM was given it")
    flags = parser.parse_args()
    agents.set_tracing_disabled(True)
    model, verdicts = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32), []
    cases = [(name, stream) for name in AGENTS for stream in (False, True)]
    async with AsyncClient(flags.url, run="live-agents") as client:
        await client.configure(model=flags.model, sampling={"temperature": 0.7, "max_tokens": 64}, max_calls=8)
        for front in flags.engines:
            print(front)
            results = await asyncio.gather(*(rollout(client, front, *case) for case in cases))
            for (name, stream), result in zip(cases, results, strict=True):
                verdicts.append(report(model, f"  {name:27} {'streamed' if stream else 'plain':8}", *result))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    asyncio.run(main())
