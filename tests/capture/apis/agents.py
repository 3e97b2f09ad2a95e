"""Agents on the two real SDKs. They hold every reply and event to the SDK's strict types, and echo what it added up."""

import json
from contextlib import asynccontextmanager
from typing import ClassVar

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.capture.fake_vllm import KEY

PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
MESSAGE_EVENT, RESPONSE_EVENT = TypeAdapter(RawMessageStreamEvent), TypeAdapter(ResponseStreamEvent)
STRICT = {"api_key": KEY, "max_retries": 0, "timeout": 60, "_strict_response_validation": True}


def events_in(text):
    """Of a stream in which each event is named for its type."""
    events = []
    for block in text.removesuffix("\n\n").split("\n\n") if text else ():
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


class MessagesAgent:
    path, sdk_name, sdk_class = "/v1/messages", "anthropic", anthropic.AsyncAnthropic
    error = anthropic.APIStatusError
    minimal: ClassVar = {
        "model": "m",
        "max_tokens": 32000,
        "messages": [{"role": "user", "content": "Look at the file."}],
    }
    tools: ClassVar = [
        {"name": name, "description": f"It can {name}.", "input_schema": PARAMETERS} for name in ("run", "look")
    ]

    def __init__(self, sdk, stream):
        self.sdk, self.stream, self.history = sdk, stream, list(self.minimal["messages"])

    async def ask(self, **fields):
        request = self.minimal | {"messages": self.history} | fields
        if self.stream:
            async with self.sdk.messages.stream(**request) as events:
                reply = await events.get_final_message()
        else:
            reply = await self.sdk.messages.create(**request)
        self.reply = Message.model_validate(reply.to_dict(), strict=True)
        self.history = [*self.history, {"role": "assistant", "content": [block.to_dict() for block in reply.content]}]
        return reply

    def answer(self, text="More."):
        calls = [block for block in self.reply.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call in calls]
        self.history.append({"role": "user", "content": results or text})

    @staticmethod
    def check(events):
        for event in events:
            if event["type"] != "ping":
                MESSAGE_EVENT.validate_python(event, strict=True)


class ResponsesAgent:
    path, sdk_name, sdk_class = "/v1/responses", "openai", openai.AsyncOpenAI
    error = openai.APIError
    minimal: ClassVar = {"model": "m", "input": [{"role": "user", "content": "Look at the file."}]}
    tools: ClassVar = [
        {"type": "function", "name": name, "description": f"It can {name}.", "parameters": PARAMETERS, "strict": False}
        for name in ("run", "look")
    ]

    def __init__(self, sdk, stream):
        self.sdk, self.stream, self.history = sdk, stream, list(self.minimal["input"])

    async def ask(self, **fields):
        request = self.minimal | {"input": self.history} | fields
        if self.stream:
            async with self.sdk.responses.stream(**request) as stream:
                events = [event async for event in stream]
            items = [event.item for event in events if event.type == "response.output_item.done"]
            reply = events[-1].response
            assert [item.id for item in items] == [item.id for item in reply.output]
        else:
            reply = await self.sdk.responses.create(**request)
            items = reply.output
        self.reply = Response.model_validate(reply.to_dict(), strict=True)
        self.history = [*self.history, *(item.to_dict() for item in items)]
        return reply

    def answer(self, text="More."):
        calls = [item for item in self.reply.output if item.type.endswith("_call")]
        results = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": text} for call in calls]
        self.history += results or [{"role": "user", "content": text}]

    @staticmethod
    def check(events):
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        for event in events:
            RESPONSE_EVENT.validate_python(event, strict=True)


@asynccontextmanager
async def agent_of(kind, client, front, stream, rollout_id="r", **options):
    async with kind.sdk_class(
        base_url=client.base_url(front, rollout_id, sdk=kind.sdk_name), **STRICT | options
    ) as sdk:
        yield kind(sdk, stream)
