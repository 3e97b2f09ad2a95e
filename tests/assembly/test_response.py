"""The `response` form is a Responses object that the OpenAI SDK validates, whatever items were captured."""

import json

import numpy as np
import pytest
from openai.types.responses import Response

from rollstitch import assemble
from tests.assembly.recordings import RECORDS, TRUTH, scored_chain
from tests.assembly.verdicts import ROLLOUT_ID
from tests.support import call

TEXT = {"type": "output_text", "text": "hello", "annotations": []}
MESSAGE = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [TEXT]}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "pondering"}]}
FUNCTION_CALL = {"type": "function_call", "call_id": "call_1", "name": "add", "arguments": '{"x": 1}'}
TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
TOOL_USE = {"type": "tool_use", "id": "call_1", "name": "add", "input": {"x": 1}}
THINKING = {"type": "thinking", "thinking": "pondering", "signature": "c2ln"}
BLOCK = {"type": "text", "text": "hello"}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


# Each shape, with the types of the items that it must become.
KNOWN_SHAPES = {
    "message": ([MESSAGE], ["message"]),
    "bare message": ([assistant([{"type": "output_text", "text": "hello"}], type="message")], ["message"]),
    "reasoning, message, call": ([REASONING, MESSAGE, FUNCTION_CALL], ["reasoning", "message", "function_call"]),
    "chat text": ([assistant("hello")], ["message"]),
    "chat text with nulls": ([assistant("hello", tool_calls=None, refusal=None, audio=None)], ["message"]),
    "chat parts": ([assistant([BLOCK])], ["message"]),
    "chat tool call": ([assistant(None, tool_calls=[TOOL_CALL])], ["function_call"]),
    "chat text and tool calls": (
        [assistant("hello", tool_calls=[TOOL_CALL, TOOL_CALL | {"id": "call_2"}])],
        ["message", "function_call", "function_call"],
    ),
    "chat reasoning": ([assistant("hello", reasoning_content="pondering")], ["reasoning", "message"]),
    "anthropic blocks as Gym stores them": (
        [{"type": "reasoning", "summary": REASONING["summary"]}, assistant([BLOCK, TOOL_USE], type="message")],
        ["reasoning", "message", "function_call"],
    ),
    "anthropic message": (
        [assistant([THINKING, BLOCK, TOOL_USE], type="message")],
        ["reasoning", "message", "function_call"],
    ),
}
ODD_SHAPES = {
    "none": [],
    "empty item": [{}],
    "unknown type": [{"type": "hologram", "depth": 3}],
    "type that is no string": [{"type": ["message"]}],
    "no content": [assistant(None)],
    "empty content": [assistant([])],
    "numeric content": [assistant(7)],
    "odd parts": [assistant(["hello", None, 7, {"type": "image"}, {"type": "text", "text": None}, {"type": {}}])],
    "refusal": [assistant(None, refusal="no"), assistant([{"type": "refusal", "refusal": "no"}], type="message")],
    "user message": [{"type": "message", "role": "user", "content": "hello"}],
    "odd id and status": [MESSAGE | {"id": 7, "status": "finished"}, FUNCTION_CALL | {"id": 7, "status": "finished"}],
    "null id and status": [MESSAGE | {"id": None, "status": None}],
    "odd annotations": [MESSAGE | {"content": [TEXT | {"annotations": None}, TEXT | {"annotations": [{"x": 1}]}]}],
    "odd text logprobs": [MESSAGE | {"content": [TEXT | {"logprobs": [-0.5]}]}],
    "bare reasoning": [{"type": "reasoning"}],
    "odd reasoning": [{"type": "reasoning", "summary": "pondering", "content": "pondering"}],
    "odd summary": [REASONING | {"summary": ["pondering", {"text": "more"}]}],
    "bare function call": [{"type": "function_call"}],
    "parsed arguments": [FUNCTION_CALL | {"arguments": {"x": 1}}],
    "odd tool calls": [assistant("", tool_calls=[{}, None, {"function": "add"}]), assistant("", tool_calls="add")],
    "blocks outside a message": [THINKING, BLOCK, TOOL_USE],
    "redacted thinking": [{"type": "redacted_thinking", "data": "c2ln"}],
    "incomplete built-in call": [{"type": "web_search_call"}],
    "stale token fields": [MESSAGE | {"prompt_token_ids": [9], "generation_token_ids": [9]}, MESSAGE],
}
SHAPES = {name: items for name, (items, _) in KNOWN_SHAPES.items()} | ODD_SHAPES


def two_turns(**fields):
    return [call("a", [1, 2], [3], **fields), call("b", [1, 2, 3, 4], [5, 6], **fields)]


def carriers(response):
    return [item for item in response["output"] if "generation_token_ids" in item]


def assert_carries(response, records):
    """The SDK accepts it, and its items carry these calls, each extending everything before it."""
    usage = Response.model_validate(response).usage
    history = []
    for item, record in zip(carriers(response), records, strict=True):
        prompt, generation = list(item["prompt_token_ids"]), list(item["generation_token_ids"])
        assert prompt[: len(history)] == history
        assert (prompt, generation) == (record["prompt_token_ids"], record["generation_token_ids"])
        assert np.array_equal(np.float32(item["generation_log_probs"]), np.float32(record["generation_log_probs"]))
        for name, values in record.get("top_logprobs", {}).items():
            assert np.array_equal(np.float32(item["top_logprobs"][name]), np.float32(values))
        history = prompt + generation
    assert usage.input_tokens == len(records[0]["prompt_token_ids"])
    assert usage.output_tokens == sum(len(record["generation_token_ids"]) for record in records)
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


async def served(http, records):
    (await http.post("/v1/captures", json=records)).raise_for_status()
    return (await http.post(f"/v1/rollouts/{ROLLOUT_ID}/seal", json={})).raise_for_status().json()["response"]


@pytest.mark.parametrize("shape", SHAPES)
async def test_any_captured_items_become_a_valid_response(http, shape):
    records = two_turns(output_items=SHAPES[shape])
    local = assemble(records)
    assert_carries(local.response, records)
    assert_carries(await served(http, records), records)
    assert [turn.output_items for turn in local.samples[0].turns] == [SHAPES[shape]] * 2


@pytest.mark.parametrize("shape", KNOWN_SHAPES)
def test_text_reasoning_and_tool_calls_keep_their_order_and_content(shape):
    items, types = KNOWN_SHAPES[shape]
    response = Response.model_validate(assemble(two_turns(output_items=items)).response)
    assert [item.type for item in response.output] == types * 2
    assert response.output_text == "hello" * 2 * types.count("message")
    for item in response.output:
        if item.type == "function_call":
            assert (item.name, json.loads(item.arguments), item.call_id[:5]) == ("add", {"x": 1}, "call_")
        if item.type == "reasoning":
            assert [part.text for part in item.summary + (item.content or [])] == ["pondering"]


@pytest.mark.parametrize(("index", "expected"), [(None, "function_call"), (0, "reasoning"), (1, "message")])
def test_token_item_index_picks_the_item_that_carries_the_tokens(index, expected):
    records = two_turns(output_items=[REASONING, MESSAGE, FUNCTION_CALL], token_item_index=index)
    assert [item["type"] for item in carriers(assemble(records).response)] == [expected] * 2


async def test_a_carrier_appears_only_on_the_calls_that_captured_it(http):
    mask = {"ids": [3, 9], "counts": [2]}
    first, second = carriers(await served(http, [call("a", [1], [3], sampling_mask=mask), call("b", [1, 3], [4])]))
    assert first["sampling_mask"] == mask
    assert [first.get("top_logprobs"), second.get("top_logprobs"), second.get("sampling_mask")] == [None] * 3


@pytest.mark.parametrize("records", [[], [call("a", [1], [2]), call("b", [7], [8])]], ids=["no calls", "two roots"])
async def test_a_masked_response_is_valid_failed_and_empty(http, records):
    for payload in (assemble(records).response, await served(http, records)):
        response = Response.model_validate(payload)
        assert (response.status, response.output) == ("failed", [])


async def test_the_recordings_give_valid_responses_on_the_server_and_in_the_client(http):
    by_id = {record["model_call_id"]: record for record in RECORDS}
    rollouts = [{"rollout_id": name, "terminal_call_id": truth["terminal_call_id"]} for name, truth in TRUTH.items()]
    (await http.post("/v1/captures", json=RECORDS)).raise_for_status()
    reply = await http.post("/v1/batches", json={"rollouts": rollouts, "mode": "terminal"})
    for rollout_id, trajectory in zip(TRUTH, reply.raise_for_status().json()["trajectories"], strict=True):
        chain = [by_id[call_id] for call_id in scored_chain(rollout_id)]
        assert_carries(trajectory["response"], chain)
        assert_carries(assemble(chain).response, chain)
