"""A push to a rollout that is not in memory reads a few entries, and ends as it would have with them all."""

import asyncio
import random

import pytest

from rollstitch.ledger.head import Head
from rollstitch.records.requests import CaptureQuery, Retirement, SealRequest
from rollstitch.service import loading
from rollstitch.service.budget import Share
from rollstitch.service.excerpts import take_excerpt
from rollstitch.service.lifecycle import Retire, delete_run, retire
from rollstitch.service.seal import seal
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import Key, StoreFull
from rollstitch.wire import encoding
from tests.assembly.simulation import Simulation
from tests.assembly.verdicts import answer
from tests.service.in_process import push, service_on
from tests.service.wire import chat, delta
from tests.support import call, event, trained_tokens

NO_CACHE, AMPLE = 1, 2**28


class CountingStore:
    """Counts the entries that the real store hands over."""

    def __init__(self, store):
        self._store, self.queues, self.entries_read = store, store.queues, 0

    def __getattr__(self, name):
        def counted(*arguments):
            found = getattr(self._store, name)(*arguments)
            if name in ("read", "entries", "mentions"):
                self.entries_read += sum(len(getattr(each, "entries", each)) for each in found if each)
            return found

        return counted


def serving(location, cache_bytes):
    return service_on(CountingStore(open_store(location)), cache_bytes)


async def sealed(service, run, **request):
    delivery = await seal(service, Key(run, "r"), SealRequest(format="samples", **request), Share(service.budget))
    return delivery.trajectory.with_tree(delivery.tree())


async def read_on(service, run, cursors):
    """The records since the last such call."""
    share, query = Share(service.budget), CaptureQuery(after=cursors.get(run))
    excerpt = await take_excerpt(service, Key(run, "r"), query, share)
    share.close()
    cursors[run] = excerpt.cursor
    return encoding.dumps(list(excerpt.records(service.store)))


def deltas(turns):
    first, *others = chat(turns)
    return [first, *(delta(record, f"c{turn}", 2 * turn + 2) for turn, record in enumerate(others))]


def with_resends_and_conflicts(records, rng):
    for at, record in enumerate(records):
        yield record
        if rng.random() < 0.2:
            yield rng.choice(records[: at + 1]) | ({"model": "another"} if rng.random() < 0.1 else {})


async def test_windows_admit_refuse_and_read_back_exactly_what_the_whole_log_does(location, monkeypatch):
    monkeypatch.setattr(loading, "_FEW_ENTRIES", 1)
    async with serving(location, AMPLE) as warm, serving(location, NO_CACHE) as cold:
        with_deltas = (each for each in map(Simulation, range(1000)) if each.sends_deltas and len(each.calls) > 4)
        for _, simulation in zip(range(30), with_deltas, strict=False):
            rng, runs = random.Random(simulation.seed), [f"{side}{simulation.seed}" for side in "wc"]
            cursors = {}
            order = {call.id: at for at, call in enumerate(simulation.calls)}
            records = sorted(simulation.records, key=lambda record: order[record["model_call_id"]] + rng.gauss(0, 1))
            for record in with_resends_and_conflicts(records, rng):
                assert await push(warm, runs[0], record) == await push(cold, runs[1], record), simulation.seed
                if rng.random() < 0.5:  # the one rollout that was last used stays in memory
                    await push(cold, "other", event("begin", "a"))
                if rng.random() < 0.5:
                    assert await read_on(warm, runs[0], cursors) == await read_on(cold, runs[1], cursors)
            expected, found = [await sealed(warm, run, mode="forest") for run in runs]
            assert answer(found) == answer(expected), simulation.seed


@pytest.mark.parametrize("cache_bytes", [AMPLE, NO_CACHE])
async def test_a_ceiling_counts_what_side_calls_added_however_long_ago(location, cache_bytes):
    first, *others, last = deltas(40)
    async with serving(location, cache_bytes) as service:
        await service.settings.change("run", {"max_total_tokens": 1000})
        for record in [first, *(each | {"side_call": True} for each in others), last]:
            await push(service, "run", record, record | {"rollout_id": "other"})
        assert [Head.read(service.store.record(Key("run", name)).head).spent for name in ("r", "other")] == [
            [2, 80]
        ] * 2


@pytest.mark.parametrize("cache_bytes", [AMPLE, NO_CACHE])
@pytest.mark.parametrize("ceiling_set_at", [0, 20])
async def test_a_ceiling_counts_deltas_that_come_before_their_base(location, cache_bytes, ceiling_set_at):
    records = deltas(40)
    orders = {"r": records, "reversed": records[::-1], "shuffled": random.Random(0).sample(records, 40)}
    async with serving(location, cache_bytes) as service:
        for turn in range(40):
            if turn == ceiling_set_at:
                await service.settings.change("run", {"max_total_tokens": 1000})
            await push(service, "run", *(order[turn] | {"rollout_id": name} for name, order in orders.items()))
        assert [Head.read(service.store.record(Key("run", name)).head).spent for name in orders] == [[40, 80]] * 3


async def test_past_the_cache_a_late_push_reads_no_more_than_an_early_one(location):
    async with serving(location, NO_CACHE) as service:
        records, read = deltas(400), []
        for start in range(0, 400, 100):
            before = service.store.entries_read
            for record in records[start : start + 100]:
                await push(service, "run", record, record | {"rollout_id": "other"})
            read.append(service.store.entries_read - before)
        assert read[-1] < 1.5 * read[1]
        assert (await push(service, "run", records[5], records[5] | {"model": "another"})).duplicates == 1
        assert [why.code for why in (await sealed(service, "run")).mask_reasons] == ["conflicting_capture"]


@pytest.mark.parametrize("at_once", [1, 8])
async def test_two_servers_that_write_one_long_rollout_both_get_through_without_replaying_it(location, at_once):
    records = deltas(3000)

    async def write(service, own):
        for record in own:
            assert (await push(service, "run", record, event("begin", record["model_call_id"]))).accepted == 2

    async with serving(location, AMPLE) as one, serving(location, AMPLE) as other:
        await push(one, "run", *records[:2900])
        late = [delta(record, "c2899", 5800) for record in list(chat(3000))[2900:]]
        shares = [late[start :: 2 * at_once] for start in range(2 * at_once)]
        await asyncio.gather(*map(write, [one, other] * at_once, shares))
        assert one.store.entries_read + other.store.entries_read < 10 * len(records)
        assert trained_tokens(await sealed(other, "run")) == list(range(5000, 8000))


async def test_a_server_that_skips_its_read_still_answers_by_what_another_did(location):
    first, second = chat(2)
    async with serving(location, AMPLE) as owner, serving(location, AMPLE) as other:
        for run in ("sealed", "deleted"):
            await push(owner, run, first)
        await seal(other, Key("sealed", "r"), SealRequest(), Share(other.budget))
        await delete_run(other, "deleted")

        assert [each.code for each in (await push(owner, "sealed", second)).rejected] == ["rollout_sealed"]
        assert (await push(owner, "deleted", first)).accepted == 1  # from memory, it is a duplicate


async def test_past_the_cache_following_a_rollout_reads_only_what_is_new(location):
    async with serving(location, NO_CACHE) as service:
        records, cursors = deltas(1000), {}
        await push(service, "run", *records[:990])
        await read_on(service, "run", cursors)
        await push(service, "other", event("begin", "a"))
        await push(service, "run", records[990])
        before = service.store.entries_read
        for record in records[991:]:
            await push(service, "run", record)
            await push(service, "other", event("begin", "a"))
            assert record["model_call_id"].encode() in await read_on(service, "run", cursors)
        assert service.store.entries_read - before < 500


@pytest.mark.parametrize(
    "facts", [{"expected_calls": 1000}, {"terminal_call_id": "c999"}, {"terminal_response_id": "last"}, {}]
)
async def test_past_the_cache_a_waiting_seal_reads_only_what_is_new(location, facts):
    async with serving(location, NO_CACHE) as service:
        *records, last = deltas(1000)
        await push(service, "run", *records[:990], *([] if facts else [event("begin", "c999")]))
        waiting = asyncio.create_task(sealed(service, "run", wait_seconds=60, **facts))
        for record in records[990:]:
            await asyncio.sleep(0.03)
            await push(service, "run", record, call("a", [1], [2], rollout_id="other"))
        assert not waiting.done()
        assert service.store.entries_read < 3500  # once to wait, and once to index
        await push(service, "run", last | {"response_id": "last"})
        assert trained_tokens(await asyncio.wait_for(waiting, 20)) == list(range(5000, 6000))


async def test_a_waiting_seal_ends_when_its_terminal_s_base_arrives(location):
    async with serving(location, AMPLE) as service:
        first, second, third = deltas(3)
        await push(service, "run", third | {"response_id": "last"})
        waiting = asyncio.create_task(sealed(service, "run", wait_seconds=60, terminal_response_id="last"))
        for record in (second, first):
            await asyncio.sleep(0.03)
            await push(service, "run", record)
        assert trained_tokens(await asyncio.wait_for(waiting, 20)) == [5000, 5001, 5002]


async def test_a_cold_push_does_not_wait_for_the_logs_that_others_are_reading(location):
    *records, last = deltas(600)
    async with serving(location, NO_CACHE) as service:
        for run in range(17):
            await push(service, f"run{run}", *records)
        await push(service, "other", event("begin", "a"))
        readers = [asyncio.create_task(sealed(service, f"run{run}", wait_seconds=60)) for run in range(16)]
        await asyncio.sleep(0)
        await push(service, "run16", last)
        assert service.store.entries_read < 12 * len(records)
        await asyncio.gather(*readers)


async def test_a_store_with_no_room_for_the_index_still_answers_reads(location):
    def refuse(named):
        raise StoreFull

    async with serving(location, NO_CACHE) as service:
        records, cursors = deltas(100), {}
        await push(service, "run", *records[:99])
        await read_on(service, "run", cursors)
        await push(service, "run", records[99])
        await push(service, "other", event("begin", "a"))
        service.store.index = refuse
        assert b"c99" in await read_on(service, "run", cursors)


async def test_a_retired_rollout_is_not_kept_in_memory(location):
    async with serving(location, AMPLE) as service:
        await push(service, "run", *chat(3))
        trajectory = await sealed(service, "run")
        consumed = Retirement(rollout_id="r", snapshot_id=trajectory.snapshot_id, version=trajectory.version)
        assert await retire(service, [Retire(Key("run", "r"), consumed)]) == [True]
        before = service.store.entries_read
        assert (await push(service, "run", *chat(3))).duplicates == 3
        assert service.store.entries_read > before
