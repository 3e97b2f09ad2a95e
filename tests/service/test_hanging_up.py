"""A caller hangs up while its commit is under way. What it began is still finished, and counted."""

import asyncio
import gc

import pytest

from rollstitch.errors import Unavailable
from rollstitch.records.requests import Opening, SealRequest
from rollstitch.records.steps import TakeRequest
from rollstitch.service.budget import Share
from rollstitch.service.lifecycle import open_rollouts
from rollstitch.service.queue.groups import update
from rollstitch.service.queue.steps import take
from rollstitch.service.seal import seal
from rollstitch.service.service import uninterrupted
from rollstitch.store.opening import open_store
from rollstitch.store.protocol import Key
from tests.service.in_process import GatedStore, push, service_on
from tests.service.wire import A


@pytest.fixture
async def service(tmp_path):
    async with service_on(GatedStore(open_store(str(tmp_path)))) as service:
        yield service


async def hang_up_on(service, work):
    request = await service.store.held(work)
    request.cancel()
    service.store.gate.set()
    with pytest.raises(asyncio.CancelledError):
        await request


def sealing(service, **facts):
    return seal(service, Key("run", "r"), SealRequest(**facts), Share(service.budget))


def metric(service, name, **labels):
    return service.meters.registry.get_sample_value(f"rollstitch_{name}_total", labels)


async def test_a_long_list_of_openings_is_opened_whole(service):
    openings = [Opening(rollout_id=f"r{number}", attempt="next") for number in range(600)]
    await hang_up_on(service, open_rollouts(service, "run", openings))
    assert service.store.runs() == {"run": 600}


async def test_a_masked_seal_is_counted_once_with_its_reason(service):
    await push(service, "run", A)
    await hang_up_on(service, sealing(service, expected_calls=2))
    await sealing(service, expected_calls=2)
    assert metric(service, "seals", outcome="masked") == metric(service, "mask_reasons", reason="call_missing") == 1


async def test_a_step_that_is_being_pinned_is_taken_and_counted(service):
    await service.settings.change("run", {"group_size": 1})
    await push(service, "run", A)
    await sealing(service, group_id="g", reward=1)
    await update(service, "run")
    await hang_up_on(service, take(service, "run", "step", TakeRequest(groups=1)))
    assert metric(service, "groups_taken") == 1


@pytest.mark.parametrize(("failure", "errors"), [(Unavailable, 0), (ValueError, 1)])
async def test_a_failure_that_nobody_waits_for_is_logged_only_if_it_is_unexpected(caplog, failure, errors):
    async def fail():
        request.cancel()
        await asyncio.sleep(0.01)
        raise failure("store_unavailable", "it is down")

    request = asyncio.create_task(uninterrupted(fail()))
    with pytest.raises(asyncio.CancelledError):
        await request
    request = None  # asyncio reports a failure that was never read once its task is freed
    await asyncio.sleep(0)
    gc.collect()
    assert [record.levelname for record in caplog.records] == ["ERROR"] * errors
