"""Each API's own errors, before a stream and in one."""

import pytest
from anthropic.types import ErrorResponse
from starlette.responses import JSONResponse, Response, StreamingResponse

from tests.capture.apis.agents import MessagesAgent, ResponsesAgent, agent_of, events_in
from tests.capture.apis.engine import say
from tests.capture.support import listen, proxy_of, serving, url_of
from tests.support import codes

VLLM_CONTEXT = "This model's maximum context length is 2048 tokens. However, your prompt contains"
OVERFLOWS = [
    (f"{VLLM_CONTEXT} 3000 input tokens, which exceeds this limit", 3000),
    (f"{VLLM_CONTEXT} at least 2049 input tokens", 2049),
    (f"{VLLM_CONTEXT} 900000 characters (more than 165888 characters)", 2049),
    ("The decoder prompt (length 3000) is longer than the maximum model length of 2048.", 3000),
    ("Input length (3000) exceeds model's maximum context length (2048).", 3000),
    ("Input length (3000 tokens) exceeds the maximum allowed length (2048 tokens).", 3000),
    ("The input (3000 tokens) is longer than the model's context length (2048 tokens).", 3000),
]


def refusal(message, status=400):
    return JSONResponse({"error": {"message": message, "type": "BadRequestError", "code": status}}, status)


@pytest.mark.parametrize("kind", [MessagesAgent])
async def test_an_overflow_has_the_words_at_which_claude_code_compacts(ask, engine, stream):
    for message, length in OVERFLOWS:
        engine.response = refusal(message)
        answer = await ask(stream=stream)
        error = {"type": "invalid_request_error", "message": f"prompt is too long: {length} tokens > 2048 maximum"}
        assert (answer.status_code, answer.json()) == (400, {"type": "error", "error": error})


@pytest.mark.parametrize("kind", [ResponsesAgent])
async def test_an_overflow_has_openais_code_and_in_a_stream_the_event_that_codex_reads(agent, ask, engine):
    engine.response = refusal(OVERFLOWS[0][0])
    with pytest.raises(agent.error) as error:
        await agent.ask()
    assert error.value.code == "context_length_exceeded"
    answer = await ask(stream=True)
    failed = events_in(answer.text)[-1]
    assert (answer.status_code, answer.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize(
    ("response", "status", "words"),
    [
        (refusal("no such model", 404), 404, "no such model"),
        (JSONResponse({"object": "error", "message": "queue is full", "code": 503}, 503), 503, "queue is full"),
        (Response("Bad Gateway", 502), 502, "Bad Gateway"),
        (Response("<html>", 200), 502, "cannot be read"),
    ],
)
async def test_an_engines_error_is_given_in_the_agents_form(kind, ask, engine, response, status, words):
    engine.response = response
    answer = await ask()
    assert (answer.status_code, words in answer.json()["error"]["message"]) == (status, True)
    if kind is MessagesAgent:
        ErrorResponse.model_validate(answer.json(), strict=True)


@pytest.mark.parametrize(
    ("then", "words"),
    [
        ([{"error": {"message": "out of memory", "code": 500}}], "out of memory"),
        ([{"choices": [{"index": 0, "delta": {}, "finish_reason": "error"}]}], "the engine failed"),
        ([{"choices": [{"index": 0, "delta": 5}]}], "cannot be read"),
        ([], "ended before its reply did"),
    ],
)
async def test_a_stream_that_fails_raises_in_the_sdk_and_never_ends_well(kind, ask, client, url, engine, then, words):
    say(engine, {"content": "A"}, then=then)
    async with agent_of(kind, client, url, stream=True) as agent:
        with pytest.raises(kind.error, match=words):
            await agent.ask()
    events = events_in((await ask(stream=True)).text)
    if kind is MessagesAgent:
        ErrorResponse.model_validate(events.pop(), strict=True)
    kind.check(events)
    assert not {event["type"] for event in events} & {"message_stop", "response.completed", "response.output_item.done"}


async def test_a_final_refusal_has_the_status_that_stops_each_agent(kind, ask, client):
    await client.configure(max_calls=1)
    assert (await ask()).status_code == 200
    statuses = [(await ask()).status_code]
    assert not codes(await client.seal("r"))
    statuses.append((await ask()).status_code)
    assert statuses == [403 if kind is MessagesAgent else 400] * 2


async def test_an_untranslatable_request_is_a_400_and_records_nothing(ask, client):
    answer = await ask(n=2)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    assert not (await client.rollouts()).rollouts


async def test_a_wrong_key_is_each_sdks_authentication_error(kind, client, url, stream):
    async with agent_of(kind, client, url, stream, api_key="wrong") as agent:
        with pytest.raises(kind.error) as error:
            await agent.ask()
    assert type(error.value).__name__ == "AuthenticationError"


async def test_the_proxys_own_errors_have_the_agents_form(server, client):
    with listen() as listener:
        closed = url_of(listener)
    async with proxy_of(server, closed) as url, agent_of(MessagesAgent, client, url, stream=True) as agent:
        with pytest.raises(agent.error) as error:
            await agent.ask()
    assert ErrorResponse.model_validate(error.value.body, strict=True).error.type in ("api_error", "overloaded_error")


async def test_a_stream_whose_engine_vanishes_ends_with_the_apis_error(kind, server, engine, client):
    async def stream():
        yield 'data: {"id": "a", "choices": [{"index": 0, "delta": {"role": "assistant"}}]}\n\n'
        raise RuntimeError("the engine dies")

    engine.response = StreamingResponse(stream(), media_type="text/event-stream")
    async with (
        serving(engine) as upstream,
        proxy_of(server, upstream) as url,
        agent_of(kind, client, url, stream=True) as agent,
    ):
        with pytest.raises(kind.error, match="broke off"):
            await agent.ask()
