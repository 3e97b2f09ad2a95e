"""The cache of earlier calls is bounded by what they hold, not only by their number."""

from rollstitch.capture.address import Address
from rollstitch.capture.continuation import lineage
from rollstitch.capture.continuation.fingerprint import VERSION
from rollstitch.capture.engines.message import Message
from rollstitch.capture.recorder import Clients
from rollstitch.capture.settings import CaptureSettings


async def test_a_large_response_format_takes_its_share_of_the_cache(server, client, run, monkeypatch):
    monkeypatch.setattr(lineage, "_CACHED_CALLS", 100)
    note = {"sequence": "s", "reasoning": None, "steering": "x" * 40_000, "is_cut": False}
    capture = {"model_call_id": "c", "prompt_token_ids": [1], "generation_token_ids": [2], "generation_log_probs": [-1]}
    capture |= {"fingerprint_version": VERSION, "continuation_fingerprint": "f", "metadata": {"continuation": note}}
    clients = Clients(CaptureSettings(url=server.url), None)
    cache = lineage.Lineage(clients)
    for rollout_id in "abcd":
        await client.push(capture | {"rollout_id": rollout_id})
        assert (await cache.index(Address(run, rollout_id, 0, ""))).match("f", Message())[0] == "c"
    await clients.close()
    assert sorted(rollout_id for _, rollout_id, _ in cache.index.__self__._readings) == ["c", "d"]
