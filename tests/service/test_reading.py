"""Reading back: stored records, cursors, listings and metrics."""

import hashlib
import struct

import pytest

from tests.service.wire import (
    A,
    B,
    C,
    get,
    outcome,
    push,
    retire,
    seal,
    verdict,
)


def token_entry(call_id, before, prompt, generation, parent=None):
    """Every field that NeMo Gym's ``TokenEntry`` dumps. With a parent it is a delta."""
    tokens = before + prompt + generation
    digest = hashlib.sha256(b"nemo-gym-tokens" + struct.pack(f">BQ{len(tokens)}Q", 1, len(tokens), *tokens))
    return {
        "schema_version": 1,
        "rollout_id": "r",
        "model_call_id": call_id,
        "model": "",
        "prompt_token_ids": prompt,
        "generation_token_ids": generation,
        "generation_log_probs": [-0.1234567890123456] * len(generation),
        "routed_experts": None,
        "output_items": [] if parent else [{"type": "message", "content": [{"type": "output_text", "text": "é"}]}],
        "token_item_index": None if parent else 0,
        "response_id": None,
        "created_at": 0.0 if parent else 1767225600.123456,
        "parent_call_id": parent,
        "cum_len": len(tokens),
        "digest": digest.hexdigest(),
        "parent_resolution": "resolved" if parent else "root",
        "continuation_fingerprint": "",
        "continuation_context_len": 0,
        "continuation_context_digest": "",
        "parent_resolution_reason": "",
        "fingerprint_version": None,
        "prompt_is_delta": parent is not None,
        "prefix_requested": False,
        "prefix_supplied": False,
    }


@pytest.mark.parametrize("order", [1, -1])
async def test_gym_entries_come_back_unchanged(http, order):
    entries = [
        token_entry("a", [], [1, 2], [3]),
        token_entry("b", [1, 2, 3], [4], [5], "a"),
        token_entry("c", [1, 2, 3, 4, 5], [], [6], "b"),
    ][::order]
    for count, entry in enumerate(entries, 1):
        assert outcome(await push(http, entry)) == (200, 1, 0, [])
        assert (await http.get("/v1/rollouts/r/captures")).json() == entries[:count]
    assert verdict(await seal(http)) == [3, 5, 6]


async def test_a_cursor_gives_what_is_new_and_notices_a_reopened_id(http):
    path = "/v1/rollouts/r/captures"
    await push(http, A)
    cursor = (await http.get(path)).headers["x-cursor"]
    await push(http, B, C)
    newer = await get(http, path, after=cursor)
    assert (newer.json(), newer.headers["x-restarted"]) == ([B, C], "false")
    assert (await get(http, path, call_ids="a,c")).json() == [A, C]
    await http.delete("/v1/rollouts/r")
    await push(http, C)
    reopened = await get(http, path, after=cursor)
    assert (reopened.json(), reopened.headers["x-restarted"]) == ([C], "true")


async def test_a_listing_narrows_by_each_filter_and_pages_both_ways(http):
    async def listed(**query):
        page = (await get(http, "/v1/rollouts", **query)).json()
        rest = await listed(**query | {"after": page["next"]}) if page["next"] else ""
        return "".join(each["rollout_id"] for each in page["rollouts"]) + rest

    for name in "abcd":
        await push(http, A | {"rollout_id": name})
    await seal(http, "b", group_id="g", task_id="t\n%")
    await seal(http, "c", group_id="g2", expected_calls=2)
    await retire(http, await seal(http, "d", group_id="g"))
    middle = sum([(await http.get(f"/v1/rollouts/{name}")).json()["created_at"] for name in "bc"]) / 2
    for query, expected in [
        ({}, "abcd"),
        ({"order": "newest"}, "dcba"),
        ({"state": "open"}, "a"),
        ({"state": "sealed"}, "bc"),
        ({"state": "retired"}, "d"),
        ({"masked": False}, "bd"),
        ({"mask_reason": "call_missing"}, "c"),
        ({"group_id": "g"}, "bd"),
        ({"group_id": "g", "state": "sealed"}, "b"),
        ({"task_id": "t\n%"}, "b"),
        ({"since": middle}, "cd"),
        ({"until": middle}, "ab"),
    ]:
        assert await listed(**query) == await listed(**query, limit=1) == expected, query


async def test_metrics_count_outcomes_and_hold_no_id(http, run):
    async def readings():
        text = (await http.get("/metrics")).text
        assert run not in text
        return dict(line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))

    before, record = await readings(), A | {"rollout_id": run, "model_call_id": run}
    await push(http, record, record, record | {run: 1})
    for _ in range(2):
        await seal(http, run, expected_calls=2)
    await http.get(f"/v1/{run}")
    after = await readings()
    for name in (
        *(f'captures_total{{outcome="{each}"}}' for each in ("accepted", "duplicate", "invalid_record")),
        'seals_total{outcome="masked"}',
        'mask_reasons_total{reason="call_missing"}',
        "tokens_captured_total",
    ):
        assert float(after[f"rollstitch_{name}"]) - float(before.get(f"rollstitch_{name}", 0)) == 1, name
    assert float(after["rollstitch_store_bytes"]) > 0


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/openapi.json"])
async def test_a_running_server_answers_its_probes(http, path):
    assert (await http.get(path)).status_code == 200
