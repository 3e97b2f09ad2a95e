"""Only the call that a chat faithfully repeats is its parent, and any replica finds it."""

import socket

import pytest
from openai import APIStatusError
from prometheus_client import REGISTRY
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

from rollstitch import AsyncClient
from rollstitch.capture.middleware import CaptureMiddleware
from rollstitch.records.capture import Capture
from tests.capture.continuation.chat import DRIFTING, MODEL, THEN_MORE, Chat, Turn, user
from tests.capture.support import ProxyProcess, agent_at, post, serving, url_of, with_middleware


async def test_a_new_proxy_continues_a_rollout_and_shows_its_counts(chat, engine, server, client):
    first = await chat.start(**DRIFTING)
    async with serving(engine) as upstream:
        with ProxyProcess(server, "--upstream", upstream, "--continuation", "exact") as proxy:
            second = await Chat(client, proxy.url).more(first)
            metrics = await post(f"{proxy.url}/metrics", method="GET")
            rendered = await post(f"{proxy.url}/rollouts/r/v1/chat/completions/render", second.request)
    assert second.continues(first) and (await chat.more(second)).continues(second)
    assert 'rollstitch_continuation_calls_total{outcome="spliced"} 1.0' in metrics.text
    assert rendered.status_code == 404


async def test_each_capture_is_read_once_for_the_index(chat, monkeypatch):
    captures, read = AsyncClient.captures, []

    async def watched(self, rollout_id, **query):
        page = await captures(self, rollout_id, **query)
        if query.get("prompts") == "as_sent":
            read.extend(record.model_call_id for record in page.records if isinstance(record, Capture))
        return page

    monkeypatch.setattr(AsyncClient, "captures", watched)
    turns = [await chat.start(**DRIFTING)]
    for _ in range(3):
        turns.append(await chat.more(turns[-1]))
    assert read == [turn.capture.model_call_id for turn in turns[:-1]]


@pytest.mark.parametrize("place", range(4))
async def test_an_edit_anywhere_in_the_history_starts_a_new_chain(chat, engine, client, place):
    messages = (await chat.more(await chat.start(**DRIFTING))).messages
    messages[place] = messages[place] | {"content": "Something else."}
    edited = await chat.send([*messages, user("More.")])
    assert (edited.outcome, edited.prompt) == ("no_match", await engine.render(edited.request))
    assert (await chat.more(edited)).continues(edited)
    assert len((await client.seal("r", mode="forest")).samples) == 2


async def test_a_fork_and_a_compaction_give_their_forest(chat, client):
    trunk = await chat.start(**DRIFTING)
    branch, main = await chat.more(trunk, "You are a sub-agent."), await chat.more(trunk)
    summary = await chat.start("So far: a word. Go on.", **DRIFTING)
    leaves = [branch, main, await chat.more(summary)]
    samples = (await client.seal("r", mode="forest")).samples
    assert branch.continues(trunk) and main.continues(trunk) and leaves[2].continues(summary)
    assert sorted(sample.token_ids.tolist() for sample in samples) == sorted(leaf.sequence for leaf in leaves)


async def test_one_text_from_different_tokens_is_no_match_until_one_is_cancelled(chat, client):
    first = await chat.start(**DRIFTING)
    twin = await chat.start(stop=["aaaaaaa"], include_stop_str_in_output=True, structured_outputs={"regex": "a{6}"})
    assert twin.messages == first.messages and twin.sequence != first.sequence
    assert (await chat.more(first)).outcome == "ambiguous"
    await client.push({"kind": "cancel", "rollout_id": "r", "model_call_id": twin.capture.model_call_id})
    assert (await chat.more(first)).continues(first)


async def test_of_two_calls_with_the_same_tokens_the_later_is_the_parent(chat):
    await chat.start(**DRIFTING)
    again = await chat.start(**DRIFTING)
    assert (await chat.more(again)).continues(again)


async def test_any_choice_of_several_can_be_continued(chat, client):
    both = await chat.start(n=2, temperature=1.2)
    records = [record for record in (await client.captures("r")).records if isinstance(record, Capture)]
    (capture,) = [record for record in records if record.model_call_id.endswith(".1")]
    other = Turn(both.request, both.reply.model_copy(update={"choices": both.reply.choices[1:]}), capture)
    assert (await chat.more(other)).continues(other) and (await chat.more(both)).continues(both)


async def test_a_side_call_is_no_parent(chat):
    side = await chat.start(headers={"X-Side-Call": "true"}, **DRIFTING)
    assert (side.outcome, (await chat.more(side)).outcome) == ("side_call", "no_match")


async def test_a_call_of_an_earlier_life_or_attempt_is_no_parent(chat, client):
    first = await chat.start(**DRIFTING)
    assert (await chat.more(first)).continues(first)
    await client.delete("r")
    await chat.start("Say another.")
    assert (await chat.more(first)).outcome == "no_match"
    await client.delete("r")
    await chat.start(**DRIFTING)
    await client.open("r", attempt=1)
    assert (await chat.more(first, attempt=1)).outcome == "no_match"


async def test_an_engine_that_ignores_the_ids_is_recorded_as_it_ran(chat, engine):
    def counted():
        return REGISTRY.get_sample_value("rollstitch_continuation_calls_total", {"outcome": "ids_ignored"}) or 0

    first, before = await chat.start(**DRIFTING), counted()
    engine.edit = lambda path, body: (path, body and {n: v for n, v in body.items() if n != "kv_transfer_params"})
    second = await chat.more(first)
    assert (second.outcome, second.capture.parent_call_id, counted()) == ("ids_ignored", None, before + 1)
    assert second.prompt == await engine.render(second.request)


async def test_an_engine_without_the_render_route_still_answers(chat, engine):
    first = await chat.start(**DRIFTING)
    engine.edit = lambda path, body: (path.replace("/render", "/absent"), body)
    assert (await chat.more(first)).outcome == "render_failed"


@pytest.mark.parametrize("added", ["", " Wait,"])
async def test_a_cut_reply_is_resumed_from_its_tokens_and_then_continued(chat, client, added):
    first = await chat.start(**DRIFTING)
    question, prefill = first.messages[0], {"role": "assistant", "content": "aaaaaa" + added}
    longer = await chat.send([question, prefill], continue_final_message=True, add_generation_prompt=False)
    whole = prefill | {"content": prefill["content"] + longer.messages[-1]["content"]}
    last = await chat.send([question, whole, user("More.")])
    assert len(longer.prompt) - len(first.sequence) == (2 if added else 0)
    assert longer.continues(first) and last.continues(longer)
    assert (await client.seal("r")).samples[0].token_ids.tolist() == last.sequence


async def test_media_is_never_replaced_by_ids(chat, engine):
    first = await chat.start(**DRIFTING)
    # This model takes no images, so the engine gets a text in the image's place.
    engine.edit = lambda path, body: (path, body | {"messages": [*first.messages, user("More.")]})
    second = await chat.more(first, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
    assert second.outcome == "media" and "kv_transfer_params" not in engine.requests[-1][1]


@pytest.mark.parametrize("messages", ["text", [7], [{"role": "assistant", "tool_calls": 7}, user("More.")]])
async def test_misshapen_messages_get_the_engines_own_refusal(chat, messages):
    reply = await post(
        f"{chat.url}/runs/{chat.client.connection.run}/rollouts/r/v1/chat/completions", {"messages": messages}
    )
    assert reply.status_code == 400 and "rollstitch" not in reply.json()["error"]["message"]


async def test_nothing_is_generated_while_the_history_cannot_be_reached(engine):
    messages = [user("Hi."), {"role": "assistant", "content": "Hi."}, user("More.")]
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        middleware = CaptureMiddleware(engine, url=url_of(not_listening), continuation="exact", retry_seconds=0)
        async with serving(middleware) as url, agent_at(f"{url}/rollouts/r/v1") as agent:
            with pytest.raises(APIStatusError) as refusal:
                await agent.chat.completions.create(model=MODEL, messages=messages)
    assert (refusal.value.status_code, engine.requests) == (503, [])


async def test_sglang_is_asked_by_its_own_routes(engine, server, client):
    """vLLM's recordings, under SGLang's names."""

    async def as_sglang(request):
        body = await request.json()
        if request.url.path == "/v1/tokenize":
            return JSONResponse({"tokens": await engine.render(body)})
        prompt = body.get("input_ids") or await engine.render({"model": MODEL, "messages": body["messages"]})
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": "aaaaaa"},
            "finish_reason": "stop",
            "matched_stop": "b",
            "prompt_token_ids": prompt,
            "response_token_ids": [81] * 6 + [82],
            "logprobs": {"content": [{"token": "a", "logprob": -0.5}] * 7},
        }
        return JSONResponse({"id": "1", "choices": [choice]})

    routes = [Route(path, as_sglang, methods=["POST"]) for path in ("/v1/tokenize", "/v1/chat/completions")]
    sglang = Starlette(routes=[*routes, Mount("/", engine)])
    async with with_middleware(sglang, server, engine="sglang", continuation="exact") as url:
        first = await Chat(client, url).start()
        second = await Chat(client, url).more(first)
    assert second.continues(first) and second.prompt == first.sequence + THEN_MORE
