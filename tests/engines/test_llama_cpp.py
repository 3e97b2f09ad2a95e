"""What the recordings do not show, made by changing them."""

import pytest

from rollstitch.capture.engines import Uncapturable, read_reply
from tests.engines.recordings import LLAMA, plain

TEXT, IDS, SAMPLED = LLAMA["native_eos"], LLAMA["native_prompt_ids"], LLAMA["native_post_sampling_probs"]


@pytest.mark.parametrize("prompt", ["some text", [1, "and text"]])
def test_a_text_prompt_is_refused_until_its_ids_are_given(prompt):
    with pytest.raises(Uncapturable, match="no prompt ids; send prompt as the ids that /tokenize gives"):
        read_reply("llama.cpp", TEXT.request | {"prompt": prompt}, TEXT.response, "r", "c")
    assert plain(TEXT.read(prompt=prompt))[0]["prompt_token_ids"] == IDS.request["prompt"]


def test_given_ids_that_lack_a_token_are_refused():
    with pytest.raises(Uncapturable, match="26 ids, but the engine counted 27"):
        read_reply("llama.cpp", TEXT.request, TEXT.response, "r", "c", prompt_token_ids=IDS.request["prompt"][1:])


def test_the_ids_that_the_engine_got_outrank_given_ones():
    (capture,) = read_reply("llama.cpp", IDS.request, IDS.response, "r", "c", prompt_token_ids=[5] * 27)
    assert capture["prompt_token_ids"].tolist() == IDS.request["prompt"]


@pytest.mark.parametrize(
    ("in_reply", "in_request", "refusal"),
    [
        ({"tokens": []}, {"return_tokens": False}, "set return_tokens: true"),
        ({"completion_probabilities": None}, {"n_probs": 0}, "set n_probs: 1 or more"),
        ({"truncated": True}, {}, "truncated: true.*--ctx-size"),
        ({}, {"n_cmpl": 2}, "finishes 1 choices, but the request asks for 2"),
    ],
)
def test_an_inexact_reply_is_refused(in_reply, in_request, refusal):
    with pytest.raises(Uncapturable, match=refusal):
        IDS.read(IDS.events[0] | in_reply, **in_request)


@pytest.mark.parametrize(
    ("entry", "refusal"),
    [({"prob": 1.0, "top_probs": []}, "speculative decoding"), ({"prob": 0.0}, "logprob 3 is -inf")],
)
def test_a_probability_that_is_not_the_samplers_is_refused(entry, refusal):
    (reply,) = SAMPLED.events
    reply["completion_probabilities"][3] |= entry
    with pytest.raises(Uncapturable, match=refusal):
        SAMPLED.read(reply)


@pytest.mark.parametrize("row", [[], [{"id": 5, "logprob": -0.1}]])
def test_the_zero_that_stands_for_a_drafted_tokens_logprob_is_refused(row):
    (reply,) = IDS.events
    reply["completion_probabilities"][3] |= {"logprob": 0.0, "top_logprobs": row}
    with pytest.raises(Uncapturable, match="without --spec-type"):
        IDS.read(reply)


def test_progress_chunks_hold_no_tokens():
    stream = LLAMA["native_eos_stream"]
    progress = {"index": 0, "content": "", "tokens": [0], "stop": False, "prompt_progress": {"processed": 5}}
    assert plain(stream.read([progress, *stream.events])) == plain(stream.read())
