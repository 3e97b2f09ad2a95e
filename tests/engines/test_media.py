from collections import Counter

import pytest

from rollstitch import assemble
from rollstitch.assembly.link import Linker
from rollstitch.capture.engines import read_reply
from rollstitch.ledger.log import Call

CAT, DOG, SCREEN = "data:image/png;base64,Y2F0", "data:image/png;base64,ZG9n", "file:///screen.png"
PLACES = {"image": [{"offset": 1, "length": 2}]}


def chat(url):
    return {
        "messages": [{"content": [{"type": "text", "text": "?"}, {"type": "image_url", "image_url": {"url": url}}]}]
    }


def parts(url):
    return {"token_ids": [1, 9], "content_parts": [{"type": "image_url", "url": url}]}


def features(digest):
    return {"token_ids": [1, 9, 9], "features": {"mm_placeholders": PLACES, "mm_hashes": {"image": [digest]}}}


def sound(data):
    return {"messages": [{"content": [{"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}]}]}


def capture(request, call_id="a", prompt=(1, 9, 9), **fields):
    choice = {"index": 0, "token_ids": [5], "finish_reason": "stop"}
    reply = {"prompt_token_ids": list(prompt), "mm_placeholders": PLACES if "content_parts" in request else None}
    reply["choices"] = [choice | {"logprobs": {"content": [{"token_id": 5, "logprob": -1.0}]}}]
    return read_reply("vllm", request, reply, "r", call_id, **fields)[0]


def do_chain(first, second):
    trajectory = assemble([capture(first), capture(second, "b", [1, 9, 9, 5, 2])])
    return any(call.parent_call_id == "a" for call in trajectory.calls)


@pytest.mark.parametrize("request_", [chat, parts, features, sound])
def test_calls_chain_only_if_their_media_are_the_same(request_):
    assert do_chain(request_(CAT), request_(CAT))
    assert not do_chain(request_(CAT), request_(DOG))


@pytest.mark.parametrize("request_", [chat, parts, sound])
def test_media_behind_an_address_may_have_changed_and_so_never_chain(request_):
    assert not do_chain(request_(SCREEN), request_(SCREEN))


def test_the_same_image_processed_otherwise_is_another_image():
    assert not do_chain(chat(CAT), chat(CAT) | {"mm_processor_kwargs": {"do_resize": False}})


def screenshots(*urls):
    """A call for each, whose chat has all so far."""
    calls = []
    for count in range(1, len(urls) + 1):
        request = {"messages": [message for url in urls[:count] for message in chat(url)["messages"]]}
        calls.append(capture(request, f"c{count}", ([1, 9, 9, 5] * count)[:-1], created_at=count))
    return calls


def test_a_chat_that_gains_images_is_one_sample_in_which_each_follows_the_turns_that_lack_it():
    trajectory = assemble(screenshots(CAT, DOG, CAT, DOG))
    (sample,) = trajectory.samples
    assert not trajectory.breaks and [span["offset"] for span in sample.media] == [0, 5, 9, 13]
    assert [len(item["media"]) for item in trajectory.response["output"]] == [1, 2, 3, 4]


@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("stated", [{}, {"parent_call_id": "c2"}])
def test_a_changed_earlier_image_breaks_the_chain(changed, stated):
    urls = [DOG if at == changed else CAT for at in range(3)]
    trajectory = assemble([*screenshots(CAT, CAT), screenshots(*urls)[2] | stated], mode="forest")
    assert trajectory.calls[2].parent_call_id == [None, "c1"][changed]
    assert len(trajectory.samples) == 2
    assert [each.cause for each in trajectory.breaks] == ["media_changed"]


def test_retries_among_screenshots_read_each_calls_spans_a_fixed_number_of_times(monkeypatch):
    def readings_for_each_call(turns):
        calls, read = screenshots(*[CAT] * turns), []
        retries = [call | {"model_call_id": f"x{at}", "generation_token_ids": [6]} for at, call in enumerate(calls)]
        monkeypatch.setattr(Call, "media", property(lambda call: read.append(call) or media(call)))
        assemble([call for pair in zip(retries, calls, strict=True) for call in pair], mode="forest")
        return max(Counter(read).values())

    media = Call.media.fget
    assert readings_for_each_call(30) == readings_for_each_call(5)


def test_the_check_catches_a_chain_across_a_changed_image(monkeypatch):
    monkeypatch.setattr(Linker, "stated_parent", lambda self, call: self._by_id.get("c1"))
    trajectory = assemble([*screenshots(CAT), screenshots(DOG, CAT)[1] | {"parent_call_id": "c1"}])
    assert [reason.code for reason in trajectory.mask_reasons] == ["unsafe_projection"]


def test_one_span_for_all_of_a_chats_media_chains_only_with_its_equal():
    def samples(*digests):
        spans = [{"media": [{"offset": 0, "length": 1, "digest": f"unplaced:{digest}"}]} for digest in digests]
        calls = [call | span for call, span in zip(screenshots(CAT, CAT), spans, strict=True)]
        return [sample.media for sample in assemble(calls, mode="forest").samples]

    assert samples("a", "a") == [[{"offset": 0, "length": 1, "digest": "unplaced:a"}]]
    assert len(samples("a", "b")) == 2


def test_the_engines_placeholders_are_the_spans():
    assert capture(features("h"))["media"] == [{"offset": 1, "length": 2, "digest": "h"}]
    assert [(span["offset"], span["length"]) for span in capture(parts(CAT))["media"]] == [(1, 2)]


def test_a_sender_that_knows_the_spans_can_state_them():
    spans = [{"offset": 1, "length": 2, "digest": "screen-7"}]
    assert capture(chat(SCREEN), media=spans)["media"] == spans


def test_text_parts_are_no_media():
    assert "media" not in capture({"messages": [{"content": [{"type": "text", "text": CAT}, "more"]}]})


def test_sglangs_image_data_are_media():
    meta = {"finish_reason": {"type": "stop"}, "completion_tokens": 0}
    digests = {
        read_reply("sglang", request, {"output_ids": [], "meta_info": meta}, "r", "c")[0]["media"][0]["digest"]
        for request in ({"input_ids": [1], "image_data": [image]} for image in (CAT, DOG, CAT))
    }
    assert len(digests) == 2
