"""Whatever is in the place of a request's part, the request is translated or refused."""

import copy

import orjson
import pytest

from rollstitch.errors import Invalid
from tests.capture.apis import test_messages_requests as m
from tests.capture.apis import test_responses_requests as r
from tests.capture.apis.agents import PARAMETERS, MessagesAgent, ResponsesAgent
from tests.capture.apis.engine import translated

FORMAT = {"type": "json_schema", "schema": PARAMETERS}
REQUESTS = {
    MessagesAgent: {
        "system": [m.text("A")],
        "messages": [
            m.turn("user", m.text("B"), m.IMAGE, {"type": "document", "source": {"type": "text", "data": "C"}}),
            m.turn("assistant", {"type": "thinking", "thinking": "", "signature": "s"}, m.text("D"), m.use("a")),
            m.turn("user", m.result("a", [m.text("E"), {"type": "tool_reference", "tool_name": "run"}])),
        ],
        "tools": [m.TOOLS[0] | {"input_examples": [{}]}, {"type": "bash_20250124", "name": "bash"}],
        "tool_choice": {"type": "tool", "name": "run"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "low", "format": FORMAT},
        "stop_sequences": ["END"],
        "thread": {"type": "create"},
    },
    ResponsesAgent: {
        "instructions": "A",
        "input": [
            r.said("user", "B"),
            r.thought("C", id="rs_1"),
            r.said("assistant", "D", id="msg_0_x"),
            r.called("a", namespace="files"),
            r.output("a", [{"type": "input_image", "image_url": "data:,"}]),
        ],
        "tools": [r.GROUP, r.PATCH],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "patch"}]},
        "reasoning": {"effort": "low"},
        "text": {"format": FORMAT},
        "include": ["reasoning.encrypted_content"],
    },
}


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("odd", [None, 7, "", "x", [], [7], {}, {"type": []}])
async def test_no_part_of_a_request_can_cause_a_server_error(kind, odd):
    request, refused = copy.deepcopy(REQUESTS[kind]), 0
    await translated(kind, **request)
    for holder, key in list(places(request)):
        kept, holder[key] = holder[key], odd
        try:
            orjson.dumps(await translated(kind, **request))
        except Invalid:
            refused += 1
        holder[key] = kept
    assert refused
