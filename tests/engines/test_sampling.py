"""A capture's sampling is what its request and its reply state, and nothing else."""

import pytest

from rollstitch.capture.engines import read_reply
from tests.engines.recordings import LLAMA, VLLM
from tests.engines.test_sglang import CHAT, PROMPT, chat_choice, chunk, read

VLLM_CHAT, NATIVE = VLLM["chat-eos"], LLAMA["native_prompt_ids"]


def causes(capture):
    sampling = capture.get("sampling", {})
    return sampling.get("shaped_by", []), sampling.get("forced_by", [])


@pytest.mark.parametrize(
    ("fields", "shaped_by", "forced_by"),
    [
        ({"thinking_token_budget": 0}, [], ["thinking_token_budget"]),
        ({"allowed_token_ids": [5], "logit_bias": {"5": 1}}, [], ["logit_bias", "allowed_token_ids"]),
        ({"use_beam_search": "true", "vllm_xargs": {"target": 5}}, [], ["use_beam_search", "vllm_xargs"]),
        ({"min_tokens": 3, "bad_words": ["no"]}, ["min_tokens", "bad_words"], []),
        ({"thinking_token_budget": -1, "logit_bias": {}, "ignore_eos": True, "use_beam_search": "false"}, [], []),
    ],
)
def test_what_forces_or_shapes_vllms_tokens_is_named(fields, shaped_by, forced_by):
    assert causes(VLLM_CHAT.read(**fields)[0]) == (shaped_by, forced_by)


def test_vllms_token_route_has_its_parameters_nested():
    recording = VLLM["generate"]
    added = {"trace_decode_token_ids": [5], "extra_args": {"kv_transfer_params": {}}, "temperature": "0.001"}
    (capture,) = recording.read(sampling_params=recording.request["sampling_params"] | added)
    assert (capture["temperature"], causes(capture)) == (0.01, ([], ["trace_decode_token_ids"]))


def test_rows_of_chosen_tokens_are_no_heads():
    assert "top_logprobs" in VLLM_CHAT.read()[0]
    assert "top_logprobs" not in VLLM_CHAT.read(logprob_token_ids=[5])[0]


def test_a_spelled_false_is_no_stream_so_usage_is_still_checked():
    (reply,) = VLLM_CHAT.events
    reply["usage"]["completion_tokens"] += 1
    with pytest.raises(Exception, match="but the engine counted"):
        VLLM_CHAT.read(reply, stream="false")


@pytest.mark.parametrize(
    ("outer", "inner", "shaped_by", "forced_by"),
    [
        ({"custom_logit_processor": "..."}, {"beam_width": 2}, [], ["beam_width", "custom_logit_processor"]),
        ({"max_thinking_tokens": 0}, {"logit_bias": {"5": 1}}, [], ["logit_bias", "thinking_budget"]),
        ({}, {"custom_params": {"thinking_budget": 9}}, [], ["thinking_budget"]),
        ({}, {"min_new_tokens": 2, "regex": "a+"}, ["min_new_tokens", "grammar"], []),
        ({"custom_logit_processor": [None]}, {"beam_width": 1, "ignore_eos": True}, [], []),
    ],
)
def test_what_forces_or_shapes_sglangs_tokens_is_named(outer, inner, shaped_by, forced_by):
    (capture,) = read({"input_ids": PROMPT, "sampling_params": inner} | outer, chunk())
    assert causes(capture) == (shaped_by, forced_by)


def test_only_what_is_known_is_recorded_and_the_request_outranks_the_sender():
    reply = {"choices": [chat_choice()]}
    assert not {"temperature", "logprobs_mode", "sampling"} & read(CHAT, reply)[0].keys()
    known = {"temperature": 0.7, "sampling": {"top_p": 0.8, "top_k": 20, "shaped_by": ["watermark"]}}
    (capture,) = read(CHAT | {"top_k": -1, "min_tokens": 1}, reply, **known)
    assert capture["temperature"] == 0.7 and "logprobs_mode" not in capture
    assert capture["sampling"] == {"top_p": 0.8, "top_k": 0, "shaped_by": ["watermark", "min_tokens"]}
    assert read(CHAT | {"temperature": 1}, reply, **known)[0]["temperature"] == 1


PLAIN = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}


@pytest.mark.parametrize(
    ("asked", "known", "is_marked"),
    [
        ({}, {}, True),
        *((PLAIN | {name: None}, {}, True) for name in PLAIN),
        (PLAIN, {}, False),
        ({}, {"sampling": {}}, False),
        ({}, {"sampling": {"top_k": 20}}, False),
    ],
)
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_mode_beside_settings_that_the_model_may_have_chosen_is_marked(engine, asked, known, is_marked):
    reply = VLLM_CHAT.response if engine == "vllm" else {"choices": [chat_choice()]}
    (capture,) = read_reply(engine, CHAT | {"temperature": 1} | asked, reply, "r", "c", logprobs_mode="raw", **known)
    assert causes(capture) == (["unstated_defaults"] if is_marked else [], [])


def test_the_token_paths_take_no_settings_from_the_model():
    recording = VLLM["generate"]
    request = recording.request | {"sampling_params": {}}
    assert causes(read_reply("vllm", request, recording.response, "r", "c", logprobs_mode="raw")[0]) == ([], [])
    assert causes(read({"input_ids": PROMPT}, chunk(), logprobs_mode="raw")[0]) == ([], [])


def applied(**settings):
    (reply,) = NATIVE.events
    reply["generation_settings"] |= settings
    return NATIVE.read(reply)[0]


def test_llama_cpps_settings_are_those_of_its_reply():
    settings = {"top_k": 40, "top_p": 0.949999988079071, "min_p": 0.05000000074505806, "repeat_penalty": 1.1}
    assert applied(**settings, n_predict=-1)["sampling"] == {
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
    }
    unused = applied(**settings, temperature=0.5, xtc_probability=0.5, samplers=["min_p"])
    assert (unused["temperature"], unused["sampling"]["top_k"], unused["sampling"]["repetition_penalty"]) == (1, 0, 1)
    assert causes(unused) == ([], [])


@pytest.mark.parametrize(
    ("settings", "shaped_by", "forced_by"),
    [
        ({"typical_p": 0.9, "xtc_probability": 0.5, "dry_multiplier": 0.8}, ["dry", "typical_p", "xtc"], []),
        ({"dynatemp_range": 0.5, "top_n_sigma": 1.0}, ["dynatemp", "top_n_sigma"], []),
        ({"mirostat": 2, "typical_p": 0.9, "grammar": "root ::= [a]"}, ["mirostat", "grammar"], []),
        ({"ignore_eos": True, "logit_bias": [{"token": 2, "bias": None}]}, ["ignore_eos"], []),
        ({"logit_bias": [{"token": 5, "bias": 3.0}]}, [], ["logit_bias"]),
    ],
)
def test_llama_cpps_other_samplers_are_named(settings, shaped_by, forced_by):
    assert causes(applied(**settings)) == (shaped_by, forced_by)


def test_a_chat_is_not_sampled_by_a_sampling_params_that_vllm_ignores():
    chat = VLLM["chat-eos"]
    request = chat.request | {"temperature": 0.5, "max_new_tokens": 3, "sampling_params": {"temperature": 1.0}}
    (capture,) = read_reply("vllm", request | {"max_tokens": None}, chat.response, "r", "c")
    assert (capture["temperature"], capture.get("sampling", {}).get("max_tokens")) == (0.5, None)
