"""Weight versions, temperature and media come back in every form, and media is stored once."""

from rollstitch import AsyncClient, assemble
from rollstitch.ledger.arrival import arrival_of
from rollstitch.ledger.ledger import Ledger
from rollstitch.records.capture import read_record
from tests.support import call


def images(count):
    return [{"offset": 2 * n, "length": 1, "digest": f"image-{n:032}"} for n in range(count)]


def looking(turns):
    return [call(f"c{n}", [9, 2] * n + [9], [2], media=images(n + 1)) for n in range(turns)]


def test_a_response_item_has_its_calls_versions_temperature_and_media():
    versions = [{"version": "7", "start": 0, "end": 1}]
    first, second = looking(2)
    output = assemble([first, second | {"weight_versions": versions, "temperature": 0.0}]).response["output"]
    assert [item["media"] for item in output] == [images(1), images(2)]
    assert [item.get("weight_versions") for item in output] == [None, versions]
    assert [item.get("temperature") for item in output] == [None, 0.0]


def test_an_image_at_every_turn_is_stored_once():
    ledger = Ledger()
    for record in looking(200):
        ledger.admit(arrival_of(read_record(record)))
    assert len(ledger.unsaved[-1].entry) < 2 * len(ledger.unsaved[1].entry)


async def test_media_is_whole_again_after_a_restart(start_server, tmp_path):
    server = start_server(tmp_path)
    async with AsyncClient(server.url) as client:
        await client.push_many([looking(5)[n] for n in (1, 0, 4, 2, 3)])
        server.restart()
        assert [record.media for record in (await client.captures("r")).records] == [images(n) for n in (2, 1, 5, 3, 4)]
        assert (await client.seal("r")).samples[0].media == images(5)


async def test_a_rollout_that_a_batch_refuses_keeps_its_group_and_reward(client):
    await client.open("r", group_id="g")
    await client.push(call("a", [1], [2]))
    await client.seal("r", reward=1.0)
    (refused,) = await client.seal_batch([{"rollout_id": "r", "reward": 2.0}])
    assert (refused.mask_reasons[0].code, refused.group_id, refused.reward) == ("fact_conflict", "g", 1.0)
