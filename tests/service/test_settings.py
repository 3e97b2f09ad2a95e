"""A run's settings, as the service keeps them and holds pushed calls to them."""

import asyncio

import pytest

from rollstitch import AsyncClient, Invalid, assemble
from tests.support import call, codes, event

POLICY = {"temperature": 0.7, "top_p": 0.9, "top_k": -1, "max_tokens": 4}


async def test_a_change_keeps_the_settings_that_it_does_not_name(client, http, run):
    assert set((await client.settings()).model_dump().values()) == {None}
    await client.configure(sampling=POLICY, model="m", max_calls=3)
    settings = await client.configure(sampling={"temperature": 1}, max_calls=None)
    assert settings == await client.settings()
    assert settings.model_dump(exclude_none=True) == {"sampling": {"temperature": 1}, "model": "m"}
    assert (await http.get(f"/v1/runs/{run}.other/settings")).json()["model"] is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_call": 3}, "did you mean max_calls"),
        ({"max_calls": 0}, "max_calls is 0"),
        ({"sampling": {"temp": 1}}, "sampling.temp is not a known field"),
        ({"sampling": {"temperature": 0.001}}, "use 0, or 0.01 or more"),
        ({"sampling": {"temperature": 50}}, "sampling.temperature is 50"),
        ({"side_calls": {"text_contains": [""]}}, r"side_calls.text_contains\[0\]"),
        ({"side_calls": {"models": "small"}}, "side_calls.models"),
    ],
)
async def test_a_bad_setting_is_named_and_changes_nothing(client, settings, words):
    with pytest.raises(Invalid, match=words):
        await client.configure(model="m", **settings)
    assert (await client.settings()).model is None


async def test_settings_survive_a_kill_and_reach_another_server(start_server, location):
    one, other = start_server(location), start_server(location)
    async with AsyncClient(one.url) as first, AsyncClient(other.url) as second:
        assert (await second.begin("r", "a")).model is None
        await first.configure(model="m")
        await asyncio.sleep(1)
        assert (await second.begin("r", "b")).model == "m"
        one.restart()
        assert (await first.settings()).model == "m"


async def test_deleting_a_run_deletes_its_settings(client):
    await client.configure(model="m")
    await client.delete_run()
    assert (await client.settings()).model is None


@pytest.mark.parametrize("begins", [False, True])
@pytest.mark.parametrize(
    ("stated", "departure"),
    [
        ({}, None),
        ({"temperature": 0.699999988079071, "sampling": {"top_p": 0.9, "top_k": 0, "max_tokens": 3}}, None),
        ({"sampling": {"min_p": 0.2}}, None),
        ({"temperature": 1.0}, "temperature 1.0, not 0.7"),
        ({"temperature": 0.0}, "temperature 0.0, not 0.7"),
        ({"sampling": {"top_k": 20}}, "top_k 20, not -1"),
        ({"sampling": {"max_tokens": 5}}, "max_tokens 5, not 4"),
        ({"generation_token_ids": [2] * 5, "generation_log_probs": [-1.0] * 5}, "max_tokens 5, not 4"),
    ],
)
async def test_a_call_that_states_other_sampling_masks_its_rollout(client, begins, stated, departure):
    await client.configure(sampling=POLICY)
    await client.push_many([event("begin", "a")] * begins + [call("a", [1], [2]) | stated])
    copied = assemble((await client.captures("r")).records)
    trajectory = await client.seal("r")
    assert codes(trajectory) == codes(copied) == ["sampling_mismatch"] * bool(departure)
    assert all(departure in why.detail and why.call_ids == ["a"] for why in trajectory.mask_reasons)


async def test_calls_that_do_not_train_may_be_sampled_in_any_way(client):
    await client.configure(sampling=POLICY)
    others = [call("b", [5], [6], temperature=0.0, side_call=True), call("c", [7], [8], temperature=0.0)]
    await client.push_many([call("a", [1], [2], temperature=0.7), *others])
    assert codes(await client.seal("r", exclude={"call_ids": ["c"]})) == []


async def test_a_call_is_held_to_the_settings_of_its_begin(client):
    await client.configure(sampling={"temperature": 0.7})
    await client.begin("r", "a")
    await client.push(call("b", [1, 2], [3], temperature=0.7))
    await client.configure(sampling={"temperature": 1.0})
    assert (await client.begin("r", "a")).sampling == {"temperature": 0.7}
    await client.push_many([call("a", [1], [2], temperature=0.7), event("begin", "b")])
    assert (await client.begin("r", "c")).sampling == {"temperature": 1.0}
    await client.push(call("c", [1, 2, 3], [4], temperature=1.0))
    assert codes(await client.seal("r")) == []


async def test_a_rollouts_own_settings_lie_over_the_runs_and_last_through_attempts(client):
    await client.configure(sampling=POLICY, model="policy")
    await client.open("r", sampling={"temperature": 0}, model="baseline")
    await client.open("r", "next")
    told = await client.begin("r", "a", attempt=1)
    assert (told.model, told.sampling) == ("baseline", POLICY | {"temperature": 0})
    assert (await client.begin("other", "a")).model == "policy"
    await client.push(call("a", [1], [2], attempt=1, temperature=0.0, sampling={"top_p": 1.0}))
    assert codes(await client.seal("r")) == []


async def test_racing_begins_get_exactly_the_calls_that_are_left(client, server, run):
    await client.push(call("a", [1], [2]))
    await client.configure(max_calls=4)
    await client.push_many([event("begin", "title", side_call=True), event("begin", "x"), event("cancel", "x")])
    async with AsyncClient(server.url, run) as other:
        told = await asyncio.gather(*((client, other)[n % 2].begin("r", f"c{n}") for n in range(16)))
    assert [each.exhausted for each in told].count(None) == 3


async def test_a_repeated_begin_does_not_count_itself(client):
    await client.open("r", max_calls=1)
    assert [(await client.begin("r", name)).exhausted is None for name in "aab"] == [True, True, False]


async def test_a_prompts_history_counts_once_towards_the_tokens_also_out_of_memory(start_server, tmp_path):
    server = start_server(tmp_path)
    async with AsyncClient(server.url) as client:
        for turn in range(1, 41):
            if turn == 20:
                await client.configure(max_total_tokens=400)
            if turn % 10 == 0:
                server.restart()
            assert (await client.begin("r", f"c{turn}")).exhausted is None
            await client.push(call(f"c{turn}", range(10 * turn - 2), range(10 * turn - 2, 10 * turn)))
        assert "max_total_tokens of 400" in (await client.begin("r", "more")).exhausted


async def test_a_prefix_that_a_side_call_sent_first_still_counts(client):
    await client.open("r", max_total_tokens=100)
    await client.push(call("title", range(99), [500], side_call=True))
    assert (await client.begin("r", "a")).exhausted is None
    await client.push(call("a", range(99), [600]))
    assert (await client.begin("r", "b")).exhausted


async def test_none_takes_a_rollouts_own_setting_away(client):
    await client.configure(model="policy")
    await client.open("r", model="baseline", sampling={"top_k": 1})
    await client.open("r", model=None)
    told = await client.begin("r", "a")
    assert (told.model, told.sampling) == ("policy", {"top_k": 1})
