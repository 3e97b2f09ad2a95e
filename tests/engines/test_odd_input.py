import json
import pickle
import random

import pytest

from rollstitch.capture.engines import EngineFailed, ReplyReader, Uncapturable
from rollstitch.capture.engines.sse import DONE, EventSplitter
from tests.engines.recordings import RECORDED, VLLM, plain
from tests.engines.test_sglang import CHAT, STREAMED, chat_choice, chunk

ODD = [None, True, -1, 2**70, 1.5, float("nan"), "", "x", "token_id:x", [], [[]], [None], {}, {"a": 1}]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_events_are_the_same_however_the_bytes_are_cut(line_end, size):
    stream = b": ping\n\nevent: x\ndata: one\ndata:two\n\ndata: \xc3\xa9\n\ndata: [DONE]".replace(b"\n", line_end)
    splitter = EventSplitter()
    events = [event for at in range(0, len(stream), size) for event in splitter.feed(stream[at : at + size])]
    assert (events, splitter.close()) == ([b"one\ntwo", "é".encode()], [DONE])


def test_a_reply_reads_the_same_as_text_bytes_or_events():
    for recording in (VLLM["chat-multibyte"], VLLM["chat-multibyte-stream"]):
        forms = [recording.response, recording.response.encode(), recording.events]
        assert [plain(recording.read(form)) for form in forms[1:]] == [plain(recording.read(forms[0]))] * 2
        with pytest.raises(Uncapturable, match="cut short"):
            recording.read(recording.response[:-100])


def test_refusals_survive_pickling():
    for error in (Uncapturable("why"), EngineFailed("why")):
        assert str(pickle.loads(pickle.dumps(error))) == str(error)


def spoil(value, chance):
    """Puts an odd value somewhere inside."""
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value[key], dict | list) and value[key] and chance.random() < 0.85:
        spoil(value[key], chance)
    else:
        value[key] = chance.choice(ODD)


def test_an_odd_value_anywhere_gives_captures_or_a_refusal_and_no_other_error():
    chance, outcomes = random.Random(0), set()
    calls = [(each.engine, each.request, each.events) for each in RECORDED.values() if len(each.response) < 8000]
    calls += [("sglang", STREAMED, [chunk(0, 1, None), chunk(1, 4)])] * 8
    calls += [("sglang", CHAT, [{"choices": [chat_choice(meta_info=chunk()["meta_info"])]}])] * 8
    for engine, *texts in [(engine, json.dumps(request), json.dumps(events)) for engine, request, events in calls] * 40:
        request, events = map(json.loads, texts)
        spoil(chance.choice([request, events, events]), chance)
        reader = ReplyReader(engine, request)
        reader.add(events)
        try:
            outcomes.add(type(reader.captures("r", "c")))
        except (Uncapturable, EngineFailed) as error:
            outcomes.add(type(error))
    assert outcomes == {list, Uncapturable, EngineFailed}
