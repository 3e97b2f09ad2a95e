import asyncio

import pytest

from rollstitch import Client, Rejected
from rollstitch.errors import Invalid
from rollstitch.training import padded_batch
from tests.engines.recordings import LLAMA, VLLM
from tests.engines.test_odd_input import ODD
from tests.engines.test_sglang import CHAT as CHAT_REQUEST
from tests.engines.test_sglang import EXPERTS, REQUEST, chunk, encoded

PATH = "/v1/rollouts/r/completions"
CHAT = VLLM["chat-eos-stream"]


def body(recording, **more):
    return {"engine": recording.engine, "request": recording.request, "response": recording.response} | more


async def mask_codes(client):
    return [reason.code for reason in (await client.seal("r", dry_run=True)).mask_reasons]


async def test_a_pushed_reply_seals_to_the_engines_tokens(client):
    (reply,) = VLLM["chat-eos"].events
    labels = {"source": "gpu-1", "created_at": 5.0, "logprobs_mode": "raw"}
    assert await client.push_completion("r", **body(CHAT, model_call_id="first"), **labels) == ["first"]
    (sample,) = (await client.seal("r")).samples
    assert sample.token_ids.tolist() == reply["prompt_token_ids"] + reply["choices"][0]["token_ids"]
    (stored,) = (await client.captures("r")).records
    assert {name: getattr(stored, name) for name in labels} == labels


async def test_a_resend_in_another_form_is_a_duplicate_and_another_reply_is_not(http, client):
    stream = VLLM["chat-n2-stream"]
    first = (await http.post(PATH, json=body(stream))).json()
    again = (await http.post(PATH, json=body(stream, response=stream.events))).json()
    assert (first["accepted"], again["accepted"], again["duplicates"]) == (2, 0, 2)
    assert (
        await client.push_completion("r", **body(stream, response=stream.response.encode())) == again["model_call_ids"]
    )
    assert not set(await client.push_completion("r", **body(VLLM["chat-n2"]))) & set(first["model_call_ids"])


async def test_a_refusal_is_a_422_and_masks_until_the_call_is_sent_as_it_should_be(http, client):
    text = LLAMA["native_eos"]
    refused = await http.post(PATH, json=body(text))
    assert (refused.status_code, refused.json()["code"]) == (422, "uncapturable")
    assert "prompt_token_ids" in refused.json()["detail"]
    assert await mask_codes(client)
    await client.push_completion("r", **body(text), prompt_token_ids=text.truth["true_prompt_token_ids"])
    assert not await mask_codes(client)


@pytest.mark.parametrize(
    "bad", [body(VLLM["chat-no-token-ids"]), body(VLLM["chat-length"], side_cal=True), body(CHAT, response="data: {")]
)
async def test_a_refusal_masks_a_rollout_that_was_whole(client, bad):
    await client.push_completion("r", **body(CHAT))
    assert not await mask_codes(client)
    with pytest.raises(Rejected):
        await client.push_completion("r", **bad)
    assert await mask_codes(client) == ["call_refused"]


async def test_an_engines_error_cancels_the_call_that_began(http, client):
    await client.push_completion("r", **body(CHAT))
    await client.push({"kind": "begin", "rollout_id": "r", "model_call_id": "second"})
    assert await mask_codes(client)
    reply = await http.post(PATH, json=body(VLLM["error-too-long"], model_call_id="second"))
    assert (reply.status_code, reply.json()["model_call_ids"]) == (200, [])
    assert "max_model_len" in reply.json()["cancelled"]
    assert not await mask_codes(client)


async def test_a_prompt_that_outgrew_the_context_ends_the_rollout_as_truncated(client):
    await client.push_completion("r", **body(CHAT), created_at=1.0)
    error = {"error": {"message": "request (2100 tokens) exceeds the available context size (2048 tokens)"}}
    await client.push_completion("r", "llama.cpp", {"prompt": [1]}, error, created_at=2.0)
    assert (await client.seal("r")).ending == "truncated"


async def test_the_tokens_before_a_streams_error_are_kept_with_its_cancel(client):
    events = [*CHAT.events[:3], {"error": {"message": "out of memory"}}]
    assert await client.push_completion("r", **body(CHAT, response=events)) == []
    cancel, capture = sorted((await client.captures("r")).records, key=lambda record: not hasattr(record, "kind"))
    assert (cancel.kind, cancel.model_call_id, capture.finish_reason) == ("cancel", capture.model_call_id, "abort")
    assert capture.generation_token_ids.tolist() == VLLM["chat-eos"].events[0]["choices"][0]["token_ids"][:2]


@pytest.mark.parametrize("streamed", [0, 3])
async def test_a_cancel_names_the_model_as_its_capture_does_or_else_as_the_request(client, streamed):
    events = [*CHAT.events[:streamed], {"error": {"message": "out of memory"}}]
    await client.push_completion("r", **body(CHAT, request=CHAT.request | {"model": "alias"}, response=events))
    models = {record.model for record in (await client.captures("r")).records}
    assert models == {CHAT.events[0]["model"] if streamed else "alias"}


async def test_logprobs_are_refused_until_the_sender_states_the_models_defaults(client):
    sent = body(CHAT, request=CHAT_REQUEST | {"temperature": 1, "stream": True}, logprobs_mode="raw")
    await client.push_completion("unknown", **sent)
    await client.push_completion("plain", **sent, sampling={})
    with pytest.raises(Invalid, match="unstated_defaults"):
        padded_batch([await client.seal("unknown")])
    assert padded_batch([await client.seal("plain")]).loss_mask.any()


async def test_the_sender_states_what_the_request_left_to_the_engine(client):
    request = {name: value for name, value in CHAT.request.items() if name != "temperature"}
    await client.push_completion("r", **body(CHAT, request=request), temperature=0.7, sampling={"min_p": 0.1})
    (stored,) = (await client.captures("r")).records
    assert (stored.temperature, stored.sampling["min_p"]) == (0.7, 0.1)


async def test_attempts_side_calls_and_route_shapes_reach_the_capture(client):
    await client.open("r", attempt=2)
    reply = chunk(routed_experts=encoded(EXPERTS))
    await client.push_completion("r", "sglang", REQUEST, reply, route_shape=(3, 2), attempt=2, side_call=True)
    (stored,) = (await client.captures("r")).records
    assert (stored.attempt, stored.side_call, stored.routed_experts.experts.tolist()) == (2, True, EXPERTS.tolist())
    with pytest.raises(Rejected) as stale:
        await client.push_completion("r", **body(CHAT), attempt=1)
    assert stale.value.status == 409


async def test_an_odd_value_in_any_field_is_never_a_server_error(http):
    names = ["engine", "request", "response", "model_call_id", "attempt", "route_shape", "prompt_token_ids", "metadata"]
    names += ["temperature", "sampling", "created_at", "side_call"]
    odd = [value for value in ODD if value == value]
    bodies = [body(each) | {name: value} for each in (CHAT, VLLM["error-too-long"]) for name in names for value in odd]
    replies = await asyncio.gather(
        *(http.post(f"/v1/rollouts/r{at}/completions", json=each) for at, each in enumerate(bodies + odd))
    )
    assert {reply.status_code for reply in replies} == {200, 422}


def test_the_blocking_client_pushes_replies_too(server, run):
    with Client(server.url, run) as client:
        assert client.push_completion("r", **body(VLLM["chat-n2"], model_call_id="c")) == ["c", "c.1"]


async def test_a_body_that_cannot_be_read_still_masks_the_urls_rollout(client, http):
    await client.push_completion("r", **body(CHAT))
    reply = await http.post(PATH, content=b'{"engine": "vllm", "resp')
    assert (reply.status_code, reply.json()["code"]) == (422, "malformed_body")
    assert await mask_codes(client) == ["call_refused"]
