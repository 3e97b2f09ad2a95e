import json
import math

import pytest

from rollstitch.capture.engines import EngineFailed, ReplyReader, Uncapturable
from tests.engines.recordings import LLAMA, RECORDED, VLLM, plain, rows_of, text_of

NOT_COMPLETION = "call /apply-template, /tokenize and then /completion"
REFUSED = {
    "chat-no-token-ids": "no prompt ids; set return_token_ids: true",
    "chat-derender": "no prompt ids",
    "chat-render": "no choices; only /v1/chat/completions",
    "responses": "no choices; only /v1/chat/completions",
    "native_stop_string": "3 logprobs for 5 generated ids; set stream: true",
    "native_utf8": "4 logprobs for 10 generated ids.*UTF-8",
    "native_utf8_cut": "1 logprobs for 4 generated ids.*UTF-8",
    "native_utf8_stream": "4 generated ids, but the engine counted 10.*UTF-8",
    "native_utf8_cut_stream": "1 generated ids, but the engine counted 4.*UTF-8",
} | dict.fromkeys(["apply_template", "tokenize", "chat_eos", "chat_eos_stream", "chat_utf8"], NOT_COMPLETION)
FAILED = ["error-too-long", "native_error", "native_error_context"]
CAPTURED = [name for name in RECORDED if name not in [*REFUSED, *FAILED]]
STREAMS = [name for name in CAPTURED if name.endswith("stream")]


@pytest.mark.parametrize("name", REFUSED)
def test_a_recording_without_exact_tokens_is_refused_with_its_cure(name):
    with pytest.raises(Uncapturable, match=REFUSED[name]):
        RECORDED[name].read()


@pytest.mark.parametrize("name", FAILED)
def test_a_recorded_error_is_a_failure_in_the_engines_words(name):
    with pytest.raises(EngineFailed) as failure:
        RECORDED[name].read()
    assert RECORDED[name].events[0]["error"]["message"] in failure.value.detail


def vllm_entries(logprobs):
    """(logprob, head) for each token."""

    def id_of(token):
        return token if isinstance(token, int) else int(token.split(":")[1])

    if "content" not in logprobs:
        heads = [[(id_of(token), value) for token, value in row.items()] for row in logprobs["top_logprobs"]]
        return list(zip(logprobs["token_logprobs"], heads, strict=True))
    return [
        (entry["logprob"], [(id_of(top.get("token_id", top.get("token"))), top["logprob"]) for top in row])
        for entry in logprobs["content"]
        for row in [entry["top_logprobs"]]
    ]


@pytest.mark.parametrize("name", [name for name in VLLM if name in CAPTURED and name not in STREAMS])
def test_a_vllm_reply_gives_what_the_engine_reported(name):
    (reply,), request, captures = VLLM[name].events, VLLM[name].request, plain(VLLM[name].read())
    assert [capture["model_call_id"] for capture in captures] == ["c", "c.1"][: request.get("n", 1)]
    assert sum(len(capture["generation_token_ids"]) for capture in captures) == reply["usage"]["completion_tokens"]
    for capture, choice in zip(captures, reply["choices"], strict=True):
        assert capture["prompt_token_ids"] == (reply.get("prompt_token_ids") or choice["prompt_token_ids"])
        assert len(capture["prompt_token_ids"]) == reply["usage"]["prompt_tokens"]
        assert capture["generation_token_ids"] == choice["token_ids"]
        assert (capture["model"], capture["finish_reason"]) == (reply["model"], choice["finish_reason"])
        assert capture["response_id"] == (reply.get("id") or reply["request_id"])
        assert capture["temperature"] == request.get("sampling_params", request)["temperature"]
        assert capture.get("weight_versions") == choice.get("weight_versions")
        assert text_of(capture) == (choice["message"]["content"] if "message" in choice else choice.get("text", ""))
        if name == "chat-text-tokens":
            assert capture["generation_log_probs"] == [entry["logprob"] for entry in choice["logprobs"]["content"]]
            assert "top_logprobs" not in capture
        else:
            read = zip(capture["generation_log_probs"], rows_of(capture["top_logprobs"]), strict=True)
            assert list(read) == vllm_entries(choice["logprobs"])


@pytest.mark.parametrize("name", [name for name in LLAMA if name in CAPTURED])
def test_a_llama_cpp_reply_gives_what_the_recording_script_noted(name):
    recording, captures = LLAMA[name], plain(LLAMA[name].read())
    is_processed = recording.request.get("post_sampling_probs")
    value, head, as_log = ("prob", "top_probs", math.log) if is_processed else ("logprob", "top_logprobs", float)
    assert len(captures) == len(recording.truth["tokens_field"])
    for index, capture in enumerate(captures):
        events = [event for event in recording.events if event["index"] == index]
        entries = [entry for event in events for entry in event.get("completion_probabilities", ())]
        assert capture["prompt_token_ids"] == recording.truth["true_prompt_token_ids"]
        assert capture["generation_token_ids"] == recording.truth["tokens_field"][str(index)]
        assert len(capture["generation_token_ids"]) == events[-1]["tokens_predicted"]
        assert capture["generation_log_probs"] == [as_log(entry[value]) for entry in entries]
        heads = [[(top["id"], as_log(top[value])) for top in entry[head]] for entry in entries]
        assert rows_of(capture["top_logprobs"]) == heads
        assert capture["logprobs_mode"] == ("processed" if is_processed else "raw")
        assert capture["temperature"] == recording.request["temperature"]
        assert capture["finish_reason"] == ("length" if events[-1]["stop_type"] == "limit" else "stop")
        assert text_of(capture) == "".join(event["content"] for event in events)


@pytest.mark.parametrize("name", [name for name in STREAMS if name in VLLM])
def test_a_vllm_stream_gives_the_logprobs_of_its_chunks(name):
    choices = [choice for event in VLLM[name].events for choice in event["choices"] if choice.get("logprobs")]
    for index, capture in enumerate(plain(VLLM[name].read())):
        sent = [entry for choice in choices if choice["index"] == index for entry in vllm_entries(choice["logprobs"])]
        assert list(zip(capture["generation_log_probs"], rows_of(capture["top_logprobs"]), strict=True)) == sent


def split_off_logprobs(capture):
    """Twins are two runs: their random ids differ, their logprobs by rounding, and vLLM respaces plain arguments."""
    capture.pop("response_id", None)
    for item in capture["output_items"]:
        if item.pop("call_id", None):
            item["arguments"] = json.loads(item["arguments"])
    return capture.pop("generation_log_probs") + capture["top_logprobs"].pop("logprobs")


@pytest.mark.parametrize("name", [name for name in STREAMS if name[:-7] in CAPTURED])
def test_a_stream_gives_the_same_capture_as_its_plain_twin(name):
    for streamed, whole in zip(plain(RECORDED[name].read()), plain(RECORDED[name[:-7]].read()), strict=True):
        assert split_off_logprobs(streamed) == pytest.approx(split_off_logprobs(whole), abs=1e-4)
        assert streamed == whole


@pytest.mark.parametrize("name", ["chat-tool-call", "chat-tool-call-stream"])
def test_a_tool_call_becomes_a_function_call_item(name):
    (item,) = VLLM[name].read()[0]["output_items"]
    assert (item["type"], item["name"], json.loads(item["arguments"])) == ("function_call", "add", {"a": 2, "b": 3})
    assert f'"{item["call_id"]}"' in VLLM[name].response


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_cut_short_anywhere_is_refused(name):
    recording = RECORDED[name]
    events = recording.events
    last = max(at for at, event in enumerate(events) if event.get("choices") or event.get("stop"))
    for end in range(last + 1):
        with pytest.raises(Uncapturable, match="cut short"):
            recording.read(events[:end])


@pytest.mark.parametrize("name", ["chat-eos-stream", "native_eos_stream"])
def test_a_stream_that_lost_a_chunk_disagrees_with_the_engines_count(name):
    events = RECORDED[name].events
    with pytest.raises(Uncapturable, match="7 generated ids, but the engine counted 8"):
        RECORDED[name].read(events[:2] + events[3:])


@pytest.mark.parametrize("name", STREAMS)
def test_an_error_event_after_some_tokens_is_a_failure(name):
    with pytest.raises(EngineFailed, match="out of memory"):
        RECORDED[name].read([*RECORDED[name].events[:3], {"error": {"message": "out of memory", "code": 500}}])


def emptied(value):
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            emptied(inner)
        value.clear()


@pytest.mark.parametrize("name", CAPTURED)
def test_the_reader_neither_changes_an_event_nor_needs_it_afterwards(name):
    recording = RECORDED[name]
    prompt = recording.truth.get("true_prompt_token_ids")
    reader = ReplyReader(recording.engine, recording.request, prompt_token_ids=prompt)
    for event, original in zip(recording.events, recording.events, strict=True):
        reader.add(event)
        assert event == original
        emptied(event)
    assert plain(reader.captures("r", "c")) == plain(recording.read())
