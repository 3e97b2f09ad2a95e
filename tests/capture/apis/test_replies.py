"""What an agent gets, and that its echo gives the engine back the reply's own words."""

import json
import random
import re

import pytest
from prometheus_client import REGISTRY

from rollstitch.capture.middleware import CaptureMiddleware
from rollstitch.records.capture import Capture
from tests.capture.apis.agents import MessagesAgent, ResponsesAgent, agent_of, events_in
from tests.capture.apis.engine import call, message_of, more_arguments, say
from tests.capture.support import post, serving, with_middleware
from tests.capture.test_sglang import whole_chat
from tests.engines.test_sglang import IDS, TEXT
from tests.support import trained_tokens

only_messages = pytest.mark.parametrize("kind", [MessagesAgent])
only_responses = pytest.mark.parametrize("kind", [ResponsesAgent])
WORDS = ["Yes", " ", "\n\n", "é\U0001f600", '"\\', "\u2028", "data: x\n\nevent: y", "</think>"]
ARGUMENTS = ["{}", '{"a": [1, 2.5, null], "b": {"c": "é\\n"}}', '{"command": "ls"} ']
CALL_IDS = ["call_{}", "chatcmpl-tool-{}", "functions.run:{}", "é {}", "escaped_{}"]
HIDDEN = {
    MessagesAgent: {"thinking": {"type": "adaptive", "display": "omitted"}},
    ResponsesAgent: {"include": ["reasoning.encrypted_content"]},
}


def random_deltas(chance):
    """Reasoning, text and the pieces of parallel calls, in any order."""
    threads = [
        [{field: chance.choice(WORDS)} for _ in range(chance.randrange(4))] for field in ("reasoning", "content")
    ]
    starts = []
    for index in range(chance.choice([0, 0, 1, 3])):
        arguments = chance.choice(ARGUMENTS)
        cut = chance.randrange(len(arguments))
        starts.append(
            call(chance.choice(["run", "unknown"]), arguments[:cut], chance.choice(CALL_IDS).format(index), index)
        )
        threads.append([more_arguments(arguments[cut:], index)])
    threads[2:] = [starts + [piece for thread in reversed(threads[2:]) for piece in thread]]
    order = [thread for thread in threads for _ in thread]
    if chance.random() < 0.5:
        chance.shuffle(order)
    return [thread.pop(0) for thread in order]


def by_value(message):
    for each in message.get("tool_calls", ()):
        each["function"]["arguments"] = json.loads(each["function"]["arguments"])
    return message


async def echoed(agent, engine, **fields):
    """The latest reply, as the engine gets it in the next call."""
    agent.answer()
    say(engine, {"content": "Done."})
    await agent.ask(**fields)
    return engine.requests[-1].asked["messages"][1]


async def test_any_reply_comes_back_as_it_went(kind, client, url, engine, stream):
    chance = random.Random(0)
    async with agent_of(kind, client, url, stream) as first:
        for _ in range(40):
            agent, deltas = kind(first.sdk, stream), random_deltas(chance)
            fields = {"tools": kind.tools} | chance.choice([{}, HIDDEN[kind]])
            say(engine, *deltas)
            await agent.ask(**fields)
            assert by_value(await echoed(agent, engine, **fields)) == by_value(message_of(deltas))


async def test_the_sdks_strict_types_take_every_event(kind, ask, engine):
    chance = random.Random(1)
    for _ in range(40):
        say(engine, *random_deltas(chance), finish_reason=chance.choice(["stop", "tool_calls", "length", "abort"]))
        kind.check(events_in((await ask(stream=True, tools=kind.tools, **chance.choice([{}, HIDDEN[kind]]))).text))


@pytest.mark.parametrize("arguments", ['{"command": "l', "[1]", "no JSON"])
async def test_arguments_that_are_no_object_reach_the_engine_inside_one(agent, engine, arguments):
    say(engine, call("run", arguments))
    await agent.ask()
    (echo,) = by_value(await echoed(agent, engine))["tool_calls"]
    assert echo["function"]["arguments"] == {"invalid_arguments": arguments}


async def test_the_agent_sees_the_captures_id_and_only_plain_call_ids(agent, engine, client):
    say(engine, call("run", "", "functions.run:0"))
    reply = await agent.ask()
    (capture,) = (record for record in (await client.captures("r")).records if isinstance(record, Capture))
    call_id = reply.content[0].id if isinstance(agent, MessagesAgent) else reply.output[0].call_id
    assert (reply.id, bool(re.fullmatch(r"[\w-]+", call_id))) == (capture.response_id, True)


@only_messages
@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ({}, "end_turn"),
        ({"stop_reason": 200002}, "end_turn"),
        ({"stop_reason": "END"}, "stop_sequence"),
        ({"finish_reason": "length"}, "max_tokens"),
        ({"finish_reason": "abort"}, "pause_turn"),
    ],
)
async def test_a_message_says_why_it_stopped_and_what_it_used(agent, engine, ending, reason):
    say(engine, {"content": "A"}, **ending)
    reply = await agent.ask(stop_sequences=["END"])
    assert (reply.stop_reason, reply.stop_sequence) == (reason, "END" if reason == "stop_sequence" else None)
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens, reply.usage.output_tokens) == (3, 2, 2)


@only_messages
@pytest.mark.parametrize(("limit", "reason"), [(3, "tool_use"), (2, "max_tokens")])
async def test_a_tool_call_that_ran_out_of_tokens_says_so_though_the_engine_does_not(agent, engine, limit, reason):
    say(engine, call("run", "{"), finish_reason="tool_calls")
    assert (await agent.ask(max_tokens=limit)).stop_reason == reason


@only_messages
async def test_omitted_thinking_is_only_in_the_signature(agent, engine):
    say(engine, {"reasoning": "Secret."}, {"content": "A"})
    assert (await agent.ask(**HIDDEN[MessagesAgent])).content[0].thinking == ""
    assert (await echoed(agent, engine))["reasoning"] == "Secret."


@only_responses
async def test_encrypted_content_alone_brings_the_reasoning_back(agent, engine):
    say(engine, {"reasoning": "Secret."}, {"content": "A"})
    await agent.ask(**HIDDEN[ResponsesAgent])
    del agent.history[1]["content"]
    assert (await echoed(agent, engine))["reasoning"] == "Secret."


@only_responses
async def test_a_response_says_that_it_was_cut_and_what_it_used(agent, engine):
    say(engine, {"content": "A"}, finish_reason="length")
    reply = await agent.ask()
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage = reply.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (5, 2, 7)
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (2, 1)


@only_responses
async def test_each_call_has_the_form_of_its_tool(kind, agent, ask, engine):
    tools = [
        {"type": "namespace", "name": "files", "description": "", "tools": kind.tools},
        {"type": "custom", "name": "patch"},
        {"type": "tool_search", "execution": "client"},
    ]
    given = [("files__run", "{}"), ("patch", '{"input":"+a\\n"}'), ("tool_search", '{"q":1}'), ("patch", "+b")]
    deltas = [call(name, arguments, f"c{index}", index) for index, (name, arguments) in enumerate(given)]
    say(engine, *deltas)
    kind.check(events_in((await ask(stream=True, tools=tools)).text))
    run, patch, search, bare = (await agent.ask(tools=tools)).output
    assert (run.namespace, run.name, patch.input, search.arguments, bare.input) == (
        "files",
        "run",
        "+a\n",
        {"q": 1},
        "+b",
    )
    await agent.ask(tools=tools)
    assert engine.requests[-1].asked["messages"][1]["tool_calls"][:3] == message_of(deltas)["tool_calls"][:3]


async def test_text_is_live_and_no_tool_call_or_end_comes_before_the_capture_is_stored(kind, engine, server, client):
    say(engine, {"reasoning": "Hm."}, {"content": "A"}, call("run", "{}"), call("run", "{}", "b", 1), {"content": "B"})
    middleware, early = CaptureMiddleware(engine, url=server.url), []

    async def watched(scope, receive, send):
        async def noting(message):
            if message.get("body") and len((await client.captures("r")).records) < 2:  # the first is the begin
                early.extend(events_in(message["body"].decode()))
            await send(message)

        await middleware(scope, receive, noting)

    async with serving(watched) as url:
        whole = await post(client.base_url(url, "r", sdk="anthropic") + kind.path, kind.minimal | {"stream": True})
    assert ('"B"' in json.dumps(early[-1]), "run" in json.dumps(early), "run" in whole.text) == (True, False, True)
    assert not {event["type"] for event in early} & {"message_delta", "message_stop", "response.completed"}


async def test_a_long_tool_call_shows_signs_of_life(kind, ask, engine):
    counts = []
    for pieces in (1, 300):
        say(engine, call("run", '{"a": "'), *[more_arguments("x")] * pieces, more_arguments('"}'))
        kind.check(events := events_in((await ask(stream=True)).text))
        counts.append(len(events))
    assert counts[1] == counts[0] + 2


async def test_sglangs_whole_reply_is_streamed_to_the_agent(kind, engine, server, client, stream):
    engine.sampler.mode = "processed_logprobs"
    tool_calls = [{"id": id, "index": 0, "function": {"name": "run", "arguments": "{}"}} for id in "ab"]
    engine.response = whole_chat(reasoning_content="Hm.", tool_calls=tool_calls)
    async with with_middleware(engine, server, engine="sglang") as url, agent_of(kind, client, url, stream) as agent:
        assert (await agent.ask()).usage.output_tokens == len(IDS)
        assert trained_tokens(await client.seal("r", dry_run=True)) == IDS
        echo = await echoed(agent, engine)
    assert (echo["content"], echo["reasoning"], [each["id"] for each in echo["tool_calls"]]) == (
        TEXT,
        "Hm.",
        ["a", "b"],
    )


async def test_a_hosted_tool_is_left_out_and_counted(kind, ask, engine, client):
    def count():
        return REGISTRY.get_sample_value("rollstitch_left_out_tools_total", {"tool": "web_search"}) or 0

    before = count()
    await ask(tools=[*kind.tools, {"type": "web_search_2025_of_any_name", "name": "web_search"}])
    assert [tool["function"]["name"] for tool in engine.requests[0].asked["tools"]] == ["run", "look"]
    assert (count() - before, (await client.captures("r")).records[1].metadata["left_out_tools"]) == (1, ["web_search"])
