"""The client leaves out the routes that the server has, and the sample is still whole."""

import numpy as np
import pytest

from rollstitch import AsyncClient, Capture
from tests.assembly.routing import image, marks, routed

A, B_PROMPT = routed("a", [1, 2], [3, 4], 10), [1, 2, 3, 4, 5]
B = routed("b", B_PROMPT, [6], 511)


async def stored_starts(client):
    return [record.routed_experts_start or 0 for record in (await client.captures("r")).records]


@pytest.mark.parametrize("form", [dict, Capture.model_validate])
async def test_rows_that_an_earlier_call_covered_are_not_sent(client, form):
    await client.push_many([form(A), form(B)])
    assert await stored_starts(client) == [0, 3]
    [sample] = (await client.seal("r")).samples
    assert (marks(sample), sample.routed_experts.dtype) == ([10, 10, 10, 511, 511], np.uint16)


@pytest.mark.parametrize(
    ("first", "start", "expected"),
    [
        (routed("a", B_PROMPT, [9], 10), 4, [10, 10, 10, 10, 511]),
        (routed("a", [1, 2], [3, 9], 10), 2, [10, 10, 511, 511, 511]),
        (routed("a", [1, 2], [3, 9], 10, model="other"), 0, [511] * 5),
        (routed("a", [1, 2], [3, 9], 10, media=[image(1, "A")]), 1, [10, 511, 511, 511, 511]),
        (routed("a", [1, 2], [3, 9], 10, 1), 0, [511] * 5),
        (A | {"routed_experts": [[[10, 0]], [[-1, -1]], [[10, 2]]], "side_call": True}, 1, [10, 511, 511, 511, 511]),
        (A | {"routed_experts": [[[1, 2, 3]]] * 3, "side_call": True}, 0, [511] * 5),
        (A | {"routed_experts": None, "side_call": True}, 0, [511] * 5),
    ],
    ids=["retry", "drift", "model", "media", "late start", "gap", "shape", "no routes"],
)
async def test_only_rows_that_the_server_can_borrow_are_left_out(client, first, start, expected):
    await client.push_many([first, B])
    assert (await stored_starts(client))[1] == start
    [sample] = (await client.seal("r", mode="terminal", terminal_call_id="b")).samples
    assert marks(sample) == expected


async def test_every_row_is_sent_again_when_the_server_has_lost_the_earlier_call(client, http):
    await client.push(A)
    await http.delete("/v1/rollouts/r")
    await client.push(B)
    stored = (await client.captures("r", call_ids=["b"])).records[-1]
    assert stored.routed_experts.experts[:, 0].tolist() == [[511, position] for position in range(5)]


async def test_no_row_is_dropped_when_a_reused_id_holds_a_shorter_call(client, server, run):
    await client.push(A)
    async with AsyncClient(server.url, run=run) as other:
        await other.delete("r")
        await other.push(routed("a", [1, 2], [3], 20))
    await client.push(routed("b", [1, 2, 3, 9], [6], 511))
    [sample] = (await client.seal("r")).samples
    assert marks(sample) == [20, 20, 511, 511]


async def test_no_row_is_dropped_when_a_reused_id_holds_a_call_without_routes(client, http):
    await client.push(A)
    await http.delete("/v1/rollouts/r")
    await client.push(routed("a", [7, 8], [9], 20) | {"routed_experts": None, "side_call": True})
    await client.push(routed("b", [7, 8, 5], [6], 511))
    [sample] = (await client.seal("r")).samples
    assert marks(sample) == [511] * 3


async def test_a_resend_is_a_duplicate_whatever_its_sender_remembers(client, server, run):
    await client.push_many([A, B])
    async with AsyncClient(server.url, run=run) as forgetful:
        assert [(await sender.push_many([B])).duplicates for sender in (client, forgetful)] == [1, 1]


async def test_a_gym_entry_keeps_all_of_its_rows(client):
    await client.push_many([record | {"schema_version": 1} for record in (A, B)])
    assert await stored_starts(client) == [0, 0]
