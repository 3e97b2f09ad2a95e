"""Makes the fake vLLM say anything, in any pieces, and gives a request's translation with no engine at all."""

import uuid

from rollstitch.capture.address import Address
from rollstitch.capture.apis import api_at
from rollstitch.capture.apis.history import StoredResponses
from rollstitch.capture.engines.message import Message

PROMPT = [1, 2, 3, 4, 5]


def call(name, arguments="", id="call_1", index=0):
    return {"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]}


def more_arguments(arguments, index=0):
    return {"tool_calls": [{"index": index, "function": {"arguments": arguments}}]}


def say(engine, *deltas, finish_reason="stop", then=None, **ending):
    """One token for each delta, and one for the end. In a stream, ``then`` takes the place of the end."""
    deltas = [*deltas, {}]
    usage = {"prompt_tokens": len(PROMPT), "completion_tokens": len(deltas), "total_tokens": len(PROMPT) + len(deltas)}
    usage |= {"prompt_tokens_details": {"cached_tokens": 2}, "completion_tokens_details": {"reasoning_tokens": 1}}
    ending["finish_reason"] = finish_reason

    def events(_):
        frame = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1, "model": "m", "prompt_token_ids": PROMPT}
        if not engine.requests[-1].asked.get("stream"):
            choice = _tokens(len(deltas)) | {"message": message_of(deltas)} | ending
            return [frame | {"choices": [choice], "usage": usage}]
        *chunks, last = [frame | {"choices": [_tokens(1) | {"delta": delta}]} for delta in deltas]
        last["choices"][0] |= ending
        return [*chunks, *([last, frame | {"choices": [], "usage": usage}] if then is None else then)]

    engine.edit = events


def message_of(deltas):
    words = Message()
    for delta in deltas:
        words.add(delta)
    calls = [
        {"id": each.id, "type": "function", "function": {"name": each.name, "arguments": "".join(each.arguments)}}
        for each in words.tool_calls
    ]
    message = {"role": "assistant", "content": "".join(words.text)}
    return message | {
        name: value for name, value in {"reasoning": "".join(words.reasoning), "tool_calls": calls}.items() if value
    }


def _tokens(count):
    entry = {"token": "token_id:7", "logprob": -0.5, "bytes": [97], "top_logprobs": []}
    return {"index": 0, "token_ids": [7] * count, "logprobs": {"content": [entry] * count}}


class NoHistory:
    async def index(self, _):
        return StoredResponses()


async def translated(agent, **fields):
    return await api_at(agent.path).request(agent.minimal | fields, Address("run", "r", 0, agent.path), NoHistory())
