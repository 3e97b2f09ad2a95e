"""What the recordings do not show, made by changing them."""

import base64
import io
import math

import numpy as np
import pytest
from openai.types.responses import ResponseOutputItem
from pydantic import TypeAdapter

from rollstitch.capture.engines import EngineFailed, Uncapturable, read_reply
from tests.engines.recordings import VLLM, plain, rows_of

CHAT, COMPLETIONS, GENERATE = VLLM["chat-eos"], VLLM["completions-ids"], VLLM["generate"]


def parts(recording):
    (reply,) = recording.events
    return reply, reply["choices"][0]


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (lambda reply, choice: choice["logprobs"]["content"].pop(), "7 logprobs for 8 generated ids"),
        (lambda reply, choice: choice.update(logprobs=None), "0 logprobs for 8 generated ids; set logprobs: true"),
        (lambda reply, choice: choice.update(token_ids=None), "no generated ids; set return_token_ids: true"),
        (lambda reply, choice: choice["token_ids"].reverse(), "logprob 0 is for token 34, but token 2 was"),
        (lambda reply, choice: reply["usage"].update(completion_tokens=9), "8 generated ids, but the engine counted 9"),
        (lambda reply, choice: reply["prompt_token_ids"].pop(), "43 ids, but the engine counted 44"),
        (lambda reply, choice: choice["logprobs"]["content"][2].update(logprob=-9999.0), "logprob 2 is -9999.0"),
        (lambda reply, choice: choice["logprobs"]["content"][2].update(logprob=None), "logprob 2 is None"),
        (lambda reply, choice: choice["logprobs"]["content"][2].update(logprob=11.5), "--logprobs-mode raw_logprobs"),
        (lambda reply, choice: choice.update(routed_experts=npy(np.ones((50, 2, 2), "u1"))), "has 50 rows"),
        (lambda reply, choice: choice.update(routed_experts="AAAA"), "not as this engine writes"),
        (lambda reply, choice: choice.update(sampling_mask=[[34]]), "sampling_mask.counts has 1 entries for 8"),
    ],
)
def test_a_reply_that_disagrees_with_itself_is_refused(change, refusal):
    reply, choice = parts(CHAT)
    change(reply, choice)
    with pytest.raises(Uncapturable, match=refusal):
        CHAT.read(reply)


def test_hidden_reasoning_is_named_as_the_cause_of_missing_ids():
    reply, choice = parts(CHAT)
    choice.update(token_ids=None, logprobs=None)
    with pytest.raises(Uncapturable, match="leave include_reasoning on"):
        CHAT.read(reply, include_reasoning=False)


def test_a_truncated_prompt_is_refused_and_one_under_the_limit_is_not():
    with pytest.raises(Uncapturable, match="truncated to 44 ids; remove truncate_prompt_tokens"):
        CHAT.read(truncate_prompt_tokens=44)
    with pytest.raises(Uncapturable, match="truncated from 45 ids to 44"):
        COMPLETIONS.read(prompt=[5, *COMPLETIONS.request["prompt"]])
    assert len(CHAT.read(truncate_prompt_tokens=45)) == 1


def test_a_prompt_of_embeddings_is_refused():
    with pytest.raises(Uncapturable, match="prompt_embeds"):
        COMPLETIONS.read(prompt_embeds="AAAA")


def test_prompt_ids_come_from_the_request_only_where_the_engine_must_have_used_them():
    reply, _ = parts(GENERATE)
    assert plain(GENERATE.read(reply | {"prompt_token_ids": None})) == plain(GENERATE.read())
    reply, _ = parts(CHAT)
    with pytest.raises(Uncapturable, match="no prompt ids"):
        CHAT.read(reply | {"prompt_token_ids": None}, kv_transfer_params={"prompt_token_ids": [1] * 44})


def test_a_head_keeps_its_order_and_sentinels_and_loses_repeats_and_nulls():
    reply, choice = parts(CHAT)
    choice["logprobs"]["content"][0]["logprob"] = -3.0
    row = [(34, -3.0), (4, -0.2), (34, -3.0), (8, None), (6, math.nan), (9, -9999.0)]
    choice["logprobs"]["content"][0]["top_logprobs"] = [{"token": f"token_id:{i}", "logprob": v} for i, v in row]
    choice["logprobs"]["content"][1]["top_logprobs"] = []
    rows, recorded = rows_of(CHAT.read(reply)[0]["top_logprobs"]), rows_of(CHAT.read()[0]["top_logprobs"])
    assert rows == [[(34, -3.0), (4, -0.2), (9, -9999.0)], [], *recorded[2:]]


@pytest.mark.parametrize("is_echoed", [True, False])
def test_each_choice_of_a_batch_gets_its_own_prompt(is_echoed):
    prompts = [[1, 2], [3, 4, 5]]
    choices = [
        {"index": index, "text": "x", "token_ids": [10 + index], "finish_reason": "length"}
        | {"logprobs": {"tokens": ["x"], "token_logprobs": [-1.0], "top_logprobs": [{"x": -1.0}]}}
        | {"prompt_token_ids": prompts[index // 2] if is_echoed else None}
        for index in (3, 0, 2, 1)
    ]
    reply = {"choices": choices, "usage": {"prompt_tokens": 5, "completion_tokens": 4}}
    captures = plain(read_reply("vllm", {"prompt": prompts, "n": 2}, reply, "r", "c"))
    assert [(c["model_call_id"], c["prompt_token_ids"], c["generation_token_ids"]) for c in captures] == [
        ("c", [1, 2], [10]),
        ("c.1", [1, 2], [11]),
        ("c.2", [3, 4, 5], [12]),
        ("c.3", [3, 4, 5], [13]),
    ]


def test_running_usage_beside_each_choice_is_not_taken_for_the_total():
    recording = VLLM["chat-n2-stream"]
    events = [event | {"usage": {"prompt_tokens": 34, "completion_tokens": 10}} for event in recording.events]
    assert plain(recording.read(events)) == plain(recording.read())


@pytest.mark.parametrize("dtype", ["u1", "<u2", "<i4"])
def test_routes_are_read_by_their_header_from_the_position_asked(dtype):
    reply, choice = parts(CHAT)
    experts = np.arange((44 + 8 - 1 - 40) * 6).reshape(-1, 3, 2).astype(dtype)
    choice["routed_experts"] = npy(experts)
    (capture,) = CHAT.read(reply, routed_experts_prompt_start=40)
    assert (capture["routed_experts"].tolist(), capture["routed_experts_start"]) == (experts.tolist(), 40)


def test_a_generate_stream_gathers_masks_and_takes_routes_and_versions_from_its_end():
    recording = VLLM["generate-stream"]
    events = recording.events
    choices = [event["choices"][0] for event in events]
    for choice in choices:
        choice["sampling_mask"] = [[token, 0] for token in choice["token_ids"]]
    versions = [{"version": "3", "start": 0, "end": 5}, {"version": None, "start": 5, "end": 12}]
    choices[-1] |= {"routed_experts": npy(np.ones((55, 2, 2), "u1")), "weight_versions": versions}
    (capture,) = recording.read(events)
    assert rows_of(capture["sampling_mask"]) == [[token, 0] for token in capture["generation_token_ids"]]
    assert (capture["routed_experts"].shape, capture["weight_versions"]) == ((55, 2, 2), versions[:1])


@pytest.mark.parametrize("ids", [[], None])
def test_an_abort_before_any_token_is_an_empty_capture(ids):
    reply, choice = parts(CHAT)
    choice.update(token_ids=ids, logprobs=None, finish_reason="abort", message={"content": ""})
    reply["usage"]["completion_tokens"] = 0
    (capture,) = plain(CHAT.read(reply))
    assert (capture["generation_token_ids"], capture["finish_reason"]) == ([], "abort")


def test_an_abort_keeps_its_tokens_and_an_error_does_not():
    reply, choice = parts(CHAT)
    choice["finish_reason"] = "abort"
    (capture,) = plain(CHAT.read(reply))
    assert (capture["generation_token_ids"], capture["output_items"][0]["status"]) == (
        choice["token_ids"],
        "incomplete",
    )
    choice["finish_reason"] = "error"
    with pytest.raises(EngineFailed):
        CHAT.read(reply)


def test_streamed_reasoning_text_and_interleaved_tool_calls_become_responses_items():
    recording = VLLM["chat-eos-stream"]
    events = recording.events
    deltas = [
        {"reasoning": "Let me "},
        {"reasoning": "add.", "content": "On "},
        {"content": "it."},
        {"tool_calls": [{"index": 0, "id": "a", "function": {"name": "add", "arguments": '{"x"'}}]},
        {"tool_calls": [{"index": 1, "id": "b", "function": {"name": "say"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ": 1}"}}]},
        {"tool_calls": [{"index": 1, "function": {"arguments": "{}"}}]},
        {},
    ]
    for event, delta in zip(events[1:-1], deltas, strict=True):
        event["choices"][0]["delta"] = delta
    items = TypeAdapter(list[ResponseOutputItem]).validate_python(recording.read(events)[0]["output_items"])
    assert [item.content[0].text for item in items[:2]] == ["Let me add.", "On it."]
    assert [(i.call_id, i.name, i.arguments) for i in items[2:]] == [("a", "add", '{"x": 1}'), ("b", "say", "{}")]
