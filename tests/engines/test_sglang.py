"""These replies are written after SGLang's source, not recorded."""

import base64
from contextlib import nullcontext

import numpy as np
import pytest

from rollstitch.capture.engines import EngineFailed, Uncapturable, read_reply
from tests.engines.recordings import plain, rows_of, text_of
from tests.support import codes

PROMPT, IDS, LOGPROBS, TEXT = [1, 2], [7, 8, 9, 6], [-0.5, -1.5, -2.5, -3.5], "abcd"
REQUEST = {"input_ids": PROMPT, "sampling_params": {"temperature": 0.7}}
STREAMED = REQUEST | {"stream": True}
CHAT = {"messages": [{"role": "user", "content": "hi"}]}
STOP, ABORT = {"type": "stop", "matched": 6}, {"type": "abort", "message": "paused"}
LOWEST = float(np.finfo(np.float32).min)
EXPERTS = np.arange(5 * 3 * 2, dtype="<i4").reshape(5, 3, 2)


def chunk(start=0, end=4, finish=STOP, **meta):
    pairs = list(zip(LOGPROBS, IDS, strict=True))[start:end]
    meta = {"id": "rid", "finish_reason": finish, "prompt_tokens": 2, "completion_tokens": end} | meta
    meta["output_token_logprobs"] = [[logprob, token, None] for logprob, token in pairs]
    meta["output_top_logprobs"] = [[[logprob, token, None], [LOWEST, 0, None]] for logprob, token in pairs]
    return {"text": TEXT[start:end], "output_ids": IDS[start:end], "meta_info": meta}


def read(request, response, **options):
    return plain(read_reply("sglang", request, response, "r", "c", **options))


def encoded(experts):
    return base64.b64encode(experts.tobytes()).decode()


def test_a_plain_reply_gives_every_field():
    versions = [{"version": "1", "start": 0, "end": 1}, {"version": "2", "start": 1, "end": 4}]
    reply = chunk(weight_version="2", weight_versions=versions, routed_experts=encoded(EXPERTS[1:]))
    (capture,) = read(REQUEST | {"routed_experts_start_len": 1}, reply, route_shape=(3, 2))
    assert (capture["prompt_token_ids"], capture["generation_token_ids"]) == (PROMPT, IDS)
    assert capture["generation_log_probs"] == LOGPROBS
    assert rows_of(capture["top_logprobs"]) == [[pair, (0, LOWEST)] for pair in zip(IDS, LOGPROBS, strict=True)]
    assert (capture["routed_experts"], capture["routed_experts_start"]) == (EXPERTS[1:].tolist(), 1)
    assert (capture["weight_versions"], text_of(capture)) == (versions, TEXT)
    assert (capture["response_id"], capture["finish_reason"], capture["temperature"]) == ("rid", "stop", 0.7)


def with_masks(start, end, finish, mode):
    """In each mask the sampled token has 0.4, and one other the rest."""
    tokens, logprobs = IDS[start:end], np.log([0.6, 0.4]).tolist()
    own = [logprobs if mode == "support" else logprobs[1]] * len(tokens)
    masks = [[3, token] for token in tokens]
    return chunk(start, end, finish, output_token_sampling_mask=masks, output_token_sampling_logprobs=own)


@pytest.mark.parametrize("mode", ["selected", "support"])
@pytest.mark.parametrize("spans", [[(0, 4)], [(0, 1), (0, 4)], [(0, 1), (1, 4)]])
def test_a_sampling_mask_comes_with_the_logprobs_under_it(mode, spans):
    chunks = [with_masks(start, end, STOP if end == 4 else None, mode) for start, end in spans]
    (capture,) = read(STREAMED, chunks, logprobs_mode="raw")
    assert rows_of(capture["sampling_mask"]) == [[3, token] for token in IDS]
    assert (capture["generation_log_probs"], capture["logprobs_mode"]) == ([np.log(0.4)] * 4, "processed")
    if mode == "support":
        assert rows_of(capture["top_logprobs"]) == [[(3, np.log(0.6)), (token, np.log(0.4))] for token in IDS]
    else:
        assert "top_logprobs" not in capture


@pytest.mark.parametrize(("counted", "is_accepted"), [(5000, True), (4997, True), (4999, False), (90, False)])
def test_a_chats_prompt_may_be_under_counted_by_three_alone(counted, is_accepted):
    reply = {"choices": [chat_choice(prompt_token_ids=[1] * 5000)], "usage": {"prompt_tokens": counted}}
    with nullcontext() if is_accepted else pytest.raises(Uncapturable, match="so it was truncated"):
        read(CHAT, reply)


async def test_a_lone_weight_version_vouches_for_the_last_token_only(client):
    assert read(REQUEST, chunk(weight_version="5"))[0]["weight_versions"] == [{"version": "5", "start": 3, "end": 4}]
    await client.push_completion("lone", "sglang", REQUEST, chunk(weight_version="5"))
    await client.push_completion(
        "spans", "sglang", REQUEST, chunk(weight_versions=[{"version": "5", "start": 0, "end": 4}])
    )
    assert codes(await client.seal("lone", require=["weight_versions"])) == ["missing_required"]
    assert codes(await client.seal("spans", require=["weight_versions"])) == []


@pytest.mark.parametrize(
    "chunks",
    [
        [chunk(0, 1, None), chunk(0, 3, None), chunk(0, 4)],
        [chunk(0, 1, None), chunk(1, 3, None), chunk(3, 4)],
        [chunk(0, 2, None), chunk(2, 4, None), chunk(4, 4)],
        [chunk(0, 1, None), chunk(0, 3, None, completion_tokens=2), chunk(0, 3, None), chunk(0, 4)],
    ],
    ids=["cumulative", "incremental", "empty last chunk", "lists ahead of the count"],
)
def test_a_stream_gives_the_same_capture_as_the_plain_reply(chunks):
    assert read(STREAMED, chunks) == read(REQUEST, chunk())


def queued_abort(start, end):
    last = chunk(0, end, ABORT) | {"output_ids": IDS[start:end]}
    del last["meta_info"]["prompt_tokens"]
    return last


@pytest.mark.parametrize("last", [queued_abort(2, 3), queued_abort(0, 3), chunk(3, 3, ABORT)])
def test_what_an_abort_repeats_is_counted_once(last):
    assert read(STREAMED, [chunk(0, 1, None), chunk(1, 3, None), last]) == read(REQUEST, chunk(0, 3, ABORT))


def test_an_abort_in_the_queue_is_an_empty_capture():
    reply = queued_abort(0, 0)
    reply["meta_info"] |= {"routed_experts": "", "weight_version": "5"}
    (capture,) = read(REQUEST, reply)
    assert (capture["generation_token_ids"], capture["finish_reason"]) == ([], "abort")


@pytest.mark.parametrize(
    "reply",
    [
        chunk(finish={"type": "abort", "message": "too long", "status_code": 400}),
        {"error": {"message": "too long"}},
        {"error": "too long"},
        {"object": "error", "message": "too long", "code": 400},
    ],
)
def test_each_form_of_error_is_a_failure(reply):
    with pytest.raises(EngineFailed, match="too long"):
        read(REQUEST, reply)


def test_a_batch_is_read_by_position_or_by_index():
    request = {"input_ids": [[1, 2], [3, 4]], "sampling_params": [{"temperature": 0.1}, {"temperature": 0.2}]}
    captures = read(request, [chunk(0, 2), chunk(0, 4)])
    assert [(c["prompt_token_ids"], c["generation_token_ids"], c["temperature"]) for c in captures] == [
        ([1, 2], IDS[:2], 0.1),
        ([3, 4], IDS, 0.2),
    ]
    chunks = [chunk(0, 1, None) | {"index": 1}, chunk(0, 2) | {"index": 0}, chunk(1, 4) | {"index": 1}]
    assert read(request | {"stream": True}, chunks) == captures


@pytest.mark.parametrize(
    ("request_", "reply", "refusal"),
    [
        ({"text": "hi"}, chunk(), "no prompt ids; set return_prompt_token_ids: true"),
        ({"input_ids": [0, 1, 2]}, chunk(), "3 ids, but the engine counted 2, so it was truncated"),
        (REQUEST, chunk() | {"output_ids": [7, 8, 9, 5]}, "logprob 3 is for token 6, but token 5"),
        (REQUEST, chunk(0, 4, completion_tokens=3), "4 generated ids, but the engine counted 3"),
        (REQUEST, chunk() | {"meta_info": {"finish_reason": STOP, "completion_tokens": 4}}, "set return_logprob: true"),
        (REQUEST, chunk(routed_experts=encoded(EXPERTS)), "does not send their shape; give route_shape"),
        (STREAMED, [chunk(0, 1, None), chunk(2, 4)], "3 generated ids, but the engine counted 4"),
        (STREAMED, [chunk(0, 1, None) | {"output_ids": [5]}, chunk()], "changes ids that were sent before"),
        (REQUEST, chunk(output_token_sampling_mask=[[t] for t in IDS]), "output_token_sampling_logprobs for every"),
        (STREAMED, [chunk(0, 3, None)], "cut short"),
    ],
)
def test_an_inexact_reply_is_refused(request_, reply, refusal):
    with pytest.raises(Uncapturable, match=refusal):
        read(request_, reply)


def test_a_route_shape_that_does_not_fit_is_refused():
    with pytest.raises(Uncapturable, match="120 bytes, which is not 5 rows of 5 x 2"):
        read(REQUEST, chunk(routed_experts=encoded(EXPERTS)), route_shape=(5, 2))


def text_logprobs(start=0, end=4):
    top = [{"token": "z", "logprob": -0.1}]
    return {"content": [{"token": TEXT[i], "logprob": LOGPROBS[i], "top_logprobs": top} for i in range(start, end)]}


def chat_choice(index=0, **more):
    choice = {"index": index, "message": {"content": TEXT}, "logprobs": text_logprobs(), "finish_reason": "stop"}
    return choice | {"prompt_token_ids": PROMPT, "response_token_ids": IDS} | more


def test_a_chat_with_meta_info_has_the_tokens_of_generate():
    reply = chunk(weight_version="5", routed_experts=encoded(EXPERTS))
    chat = {"id": "rid", "choices": [chat_choice(meta_info=reply["meta_info"])]}
    assert read(CHAT | {"temperature": 0.7}, chat, route_shape=(3, 2)) == read(REQUEST, reply, route_shape=(3, 2))


def test_what_a_chat_gives_once_belongs_to_its_first_choice():
    reply = {"choices": [chat_choice(0), chat_choice(1)], "usage": {"prompt_tokens": 2, "completion_tokens": 8}}
    reply |= {"sglext": {"routed_experts": encoded(EXPERTS)}, "metadata": {"weight_version": "5"}}
    first, second = read(CHAT | {"n": 2}, reply, route_shape=(3, 2))
    assert (first["routed_experts"], first["weight_versions"][0]["version"]) == (EXPERTS.tolist(), "5")
    assert second["generation_log_probs"] == LOGPROBS
    assert not {"routed_experts", "weight_versions", "top_logprobs"} & second.keys()


def test_a_chat_stream_takes_its_ids_from_the_late_chunk_and_is_refused_if_it_lost_a_logprob():
    events = [
        {"choices": [{"index": 0, "delta": {"content": TEXT[i]}, "logprobs": text_logprobs(i, i + 1)}]}
        for i in range(4)
    ]
    events += [
        {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]},
        {"choices": [], "sglext": {"input_ids": PROMPT, "output_ids": [IDS]}},
        {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 4}},
    ]
    assert read(CHAT | {"stream": True}, events) == read(CHAT, {"choices": [chat_choice()]})
    with pytest.raises(Uncapturable, match=r"3 logprobs for 4 generated ids.*stream: false"):
        read(CHAT | {"stream": True}, events[1:])


def test_two_calls_of_one_tool_stay_two_though_they_share_an_index():
    calls = [{"id": name, "index": 0, "function": {"name": "add", "arguments": "{}"}} for name in "ab"]
    choice = chat_choice(message={"reasoning_content": "hm", "tool_calls": calls}, finish_reason="tool_calls")
    items = read(CHAT, {"choices": [choice]})[0]["output_items"]
    assert [item.get("call_id", item["type"]) for item in items] == ["reasoning", "a", "b"]
