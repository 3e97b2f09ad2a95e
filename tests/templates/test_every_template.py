"""On every template that TRL ships, a joint is what the template itself writes there, or it is refused."""

import re
from os.path import commonprefix

import numpy as np
import pytest

from rollstitch.capture.continuation.joint import Joint
from rollstitch.capture.continuation.outcomes import NotContinued, Outcome
from tests.templates.agent import TOOLS, user
from tests.templates.template import FOLDER, shipped


def calling(*words):
    functions = [{"name": "look", "arguments": f'{{"command": "{word}"}}'} for word in words]
    calls = [{"id": word, "type": "function", "function": each} for word, each in zip(words, functions, strict=True)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


ANSWER = {"role": "assistant", "content": "It is lastwords"}
OPENING = [{"role": "system", "content": "Be brief."}, user("Look.")]
A_ROUND = [*OPENING, calling("oldcalled"), result("oldcalled", "Red.")]
RESULT = result("lastwords", "newsA")
TURNS = {  # the history, a reply that ends in "lastwords", and new messages
    "text": ([*OPENING, ANSWER | {"content": "No."}, user("Again.")], ANSWER, [user("newsA")]),
    "text after a call": (A_ROUND, ANSWER, [user("newsA")]),
    "text, then a system message": (OPENING, ANSWER, [{"role": "system", "content": "newsB"}, user("newsA")]),
    "call": (OPENING, calling("lastwords"), [RESULT]),
    "second call": (A_ROUND, calling("lastwords"), [RESULT]),
    "parallel calls": (OPENING, calling("alsocalld", "lastwords"), [result("alsocalld", "newsB"), RESULT]),
    "call, then the user": (OPENING, calling("lastwords"), [RESULT, user("newsB")]),
    "call, then a system message": (OPENING, calling("lastwords"), [RESULT, {"role": "system", "content": "newsB"}]),
}


# The others with _training in their name only add marks. DeepSeek's own take no arguments as objects.
NAMES = [
    path.stem for path in sorted(FOLDER.glob("*.jinja")) if "_training" not in path.stem or "deepseek" in path.stem
]
# These do not end a tool call as they end a text, so nothing shows how to close a cut one.
NO_END_AFTER_A_CALL = ("gptoss", "gemma4", "diffusion_gemma", "inkling", "muse_")
# These move the system message to the last question.
REFUSED = {(name, turn) for name in ("mistral_7b_v0_3", "mistral_nemo") for turn in ("text", "text after a call")}


@pytest.mark.parametrize("name", NAMES)
async def test_no_template_gives_a_wrong_prompt(name):
    template = shipped(name)

    def tokens(text):
        return np.array(template.encode(text), np.int32)

    async def render(request):
        try:
            return tokens(template.render(request))
        except Exception:
            raise NotContinued(Outcome.RENDER_FAILED) from None

    for turn, (history, reply, new) in TURNS.items():
        request = {"tools": TOOLS, "messages": [*history, reply, *new]}
        try:
            plain = await render(request)
            closed = await render(request | {"messages": [*history, reply], "add_generation_prompt": False})
        except NotContinued:
            continue
        text, (before, reply_end, closing) = template.decode(plain), template.decode(closed).partition("lastwords")
        if not reply_end:
            continue
        follows = text.partition(reply_end)[2]
        ending = re.sub(r"<\|?[^>]*$|\s+$", "", commonprefix([closing, follows]))  # noqa: RUF071
        for is_cut, end in ((False, ending), (True, "")):
            try:
                joint = await Joint(render, request, len(history), plain).after(
                    tokens(before + reply_end + end), is_cut
                )
            except NotContinued as refusal:
                if is_cut and refusal.cause is Outcome.UNKNOWN_ENDING:
                    assert reply.get("tool_calls") and name.startswith(NO_END_AFTER_A_CALL), turn
                else:
                    assert "system" in turn or (name, turn) in REFUSED, turn
                continue
            added = template.decode(joint)
            assert sorted(re.findall("news.", added)) == sorted(re.findall("news.", text)), turn
            assert follows.endswith(added) if is_cut else follows == end + added, turn
