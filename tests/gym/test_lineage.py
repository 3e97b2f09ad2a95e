"""Which stored call a request continues."""

import asyncio
import signal

import pytest

from tests.gym.support import Chat, entry

# isort: split
from rollstitch import AsyncClient, RollstitchError
from rollstitch.capture.nemo_gym import LineageStore, Sink
from rollstitch.records.capture import Capture


async def chat_of(turns, sink, store, **options):
    chat = Chat(**options)
    for _ in range(turns):
        await chat.turn(sink, store)
    return chat


async def parent_tokens(store, chat):
    return list((await store.resolve("r", chat.next_request)).match.cumulative_token_ids)


@pytest.fixture
def tokens_read(monkeypatch):
    """How many tokens each call in a reply carried, by the form of prompt that was asked for."""
    counts, original = {"as_sent": [], "full": []}, AsyncClient.captures

    async def counted(client, rollout_id, **query):
        page = await original(client, rollout_id, **query)
        captures = [record for record in page.records if isinstance(record, Capture)]
        counts[query["prompts"]] += [len(c.prompt_token_ids) + len(c.generation_token_ids) for c in captures]
        return page

    monkeypatch.setattr(AsyncClient, "captures", counted)
    return counts


async def test_each_token_is_scanned_once_and_only_the_parent_is_read_in_full(sink, store, connect, tokens_read):
    chat = await chat_of(40, sink, store)
    assert await parent_tokens(store, chat) == chat.tokens
    assert (sum(tokens_read["as_sent"]), len(tokens_read["full"])) == (len(chat.tokens), 40)

    assert await parent_tokens(connect(LineageStore), chat) == chat.tokens
    assert (sum(tokens_read["as_sent"]), len(tokens_read["full"])) == (2 * len(chat.tokens), 41)


async def test_a_chain_of_gyms_deltas_is_read_in_linear_size(sink, store, connect, tokens_read):
    chat = await chat_of(70, sink, store, delta_records=True)
    assert await parent_tokens(store, chat) == chat.tokens
    assert await parent_tokens(connect(LineageStore, max_cached_tokens=1), chat) == chat.tokens
    assert sum(tokens_read["as_sent"]) == sum(tokens_read["full"]) == 2 * len(chat.tokens)


@pytest.mark.parametrize("looks_between", [False, True])
async def test_a_reused_id_resolves_to_its_new_tokens(sink, store, connect, client, looks_between):
    old = await chat_of(2, sink, store)
    assert await parent_tokens(store, old) == old.tokens
    await client.delete("r")
    if looks_between:
        assert (await store.resolve("r", old.next_request)).reason == "no_match"
    new = await chat_of(2, sink, connect(LineageStore), first_token=50)
    assert await parent_tokens(store, new) == new.tokens != old.tokens


@pytest.mark.parametrize("end", ["retired", "next attempt"])
async def test_calls_that_are_gone_are_nobodys_parent(sink, store, client, end):
    chat = await chat_of(2, sink, store)
    await (client.retire(await client.seal("r")) if end == "retired" else client.open("r", attempt="next"))
    assert (await store.resolve("r", chat.next_request)).reason == "no_match"


async def test_a_call_in_conflict_is_nobodys_parent(sink, store, connect):
    chat = await chat_of(1, sink, store)
    assert await parent_tokens(store, chat) == chat.tokens
    with pytest.raises(RollstitchError, match="conflicting_capture"):
        await sink.put(entry("c0", [1], [9]))
    for resolver in (store, connect(LineageStore)):
        resolution = await resolver.resolve("r", chat.next_request)
        assert (resolution.status, resolution.reason) == ("unresolved", "parent_in_doubt")


async def test_a_wrong_url_is_an_error_and_not_an_empty_rollout(server, connect):
    with pytest.raises(RollstitchError, match="route_not_found"):
        await connect(LineageStore, f"{server.url}/v1").resolve("r", [])


async def test_a_stalled_service_does_not_hold_up_the_callers_loop(connect, start_server, tmp_path):
    server = start_server(tmp_path)
    sink, store = connect(Sink, server.url, timeout=5), connect(LineageStore, server.url, timeout=5)
    chat = await chat_of(1, sink, store)
    server.process.send_signal(signal.SIGSTOP)
    tasks = [asyncio.create_task(each) for each in (parent_tokens(store, chat), sink.begin_call("r", "c1"))]
    done, _ = await asyncio.wait(tasks, timeout=0.2)
    server.process.send_signal(signal.SIGCONT)
    assert not done
    assert await asyncio.gather(*tasks) == [chat.tokens, None]
