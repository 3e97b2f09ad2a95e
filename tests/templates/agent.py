"""An agent that keeps only text, in front of a scripted engine."""

from contextlib import asynccontextmanager
from itertools import pairwise

import httpx

from rollstitch.capture.engines.message import Message
from rollstitch.records.capture import Capture
from tests.capture.support import parsed, proxy_of, serving, with_middleware
from tests.templates.engine import ScriptedVllm

PARAMETERS = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"It can {name}.", "parameters": PARAMETERS}}
    for name in ("run", "look")
]


def user(content):
    return {"role": "user", "content": content}


class Agent:
    def __init__(self, engine, client, http, **fields):
        self.engine, self.client, self.http, self.fields = engine, client, http, fields
        self.messages = [{"role": "system", "content": "Be brief."}, user("Look at the file.")]

    async def gets(self, reply, **fields):
        """Sends the chat, to which the model gives this reply, and adds its echo to the chat."""
        self.engine.script = lambda _: reply
        request = {"model": "m", "messages": self.messages} | self.fields | fields
        answer, words = parsed(await self.http.post("chat/completions", json=request)), Message()
        for event in answer[:-1] if request.get("stream") else [answer]:
            words.add(event["choices"][0].get("message") or event["choices"][0]["delta"])
        echo = {"role": "assistant", "content": "".join(words.text) or None}
        if words.reasoning:
            echo["reasoning"] = "".join(words.reasoning)
        for call in words.tool_calls:
            function = {"name": call.name, "arguments": "".join(call.arguments)}
            echo.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        if request.get("continue_final_message"):
            prefill = self.messages.pop()
            echo = prefill | echo | {"content": prefill["content"] + (echo["content"] or "")}
        self.messages.append(echo)
        return echo

    async def resumes(self, reply, **fields):
        return await self.gets(reply, continue_final_message=True, add_generation_prompt=False, **fields)

    def answers(self, content=None):
        """With a result for each tool call, or else as the user."""
        content = content or f"It says {len(self.messages)}."
        calls = self.messages[-1].get("tool_calls", ())
        results = [{"role": "tool", "tool_call_id": call["id"], "content": content} for call in calls]
        self.messages += results or [user(content)]

    async def outcomes(self):
        records = (await self.client.captures("r")).records
        return [
            each.metadata["continuation"]["outcome"] for each in records if isinstance(each, Capture) and each.metadata
        ]

    def assert_shown_each_new_message_as_the_template_does(self):
        decode = self.engine.template.decode
        for before, call in pairwise(self.engine.log):
            added = decode(call.prompt[len(before.sequence) :])
            assert call.request["messages"][-1]["content"] in added
            assert self.engine.template.render(call.request).endswith(added)

    async def assert_one_exact_sample(self):
        trajectory = await self.client.seal("r")
        assert (len(trajectory.samples), trajectory.mask_sample) == (1, False), await self.outcomes()
        self.engine.assert_exact(trajectory.samples[0])
        return trajectory.samples[0]


@asynccontextmanager
async def agent_of(model, server, client, *, front="middleware", continuation="exact", drifts=True, **fields):
    engine = ScriptedVllm(None, model, drifts=drifts)
    async with (
        _front(front, engine, server, continuation) as url,
        httpx.AsyncClient(base_url=client.base_url(url, "r"), timeout=60, verify=False) as http,
    ):
        yield Agent(engine, client, http, **fields)


@asynccontextmanager
async def _front(kind, engine, server, continuation):
    if kind == "middleware":
        async with with_middleware(engine, server, continuation=continuation) as url:
            yield url
    else:
        async with serving(engine) as upstream, proxy_of(server, upstream, continuation=continuation) as url:
            yield url
