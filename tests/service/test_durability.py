"""What was acknowledged survives ``kill -9``, and a long rollout seals."""

import httpx
import msgpack
import numpy as np

from tests.service.wire import (
    MSGPACK,
    A,
    B,
    C,
    chat,
    delta,
    outcome,
    push,
    retire,
    seal,
    verdict,
)
from tests.support import event


async def test_captures_seals_and_retirements_survive_kill_9(start_server, tmp_path):
    server = start_server(tmp_path)
    async with httpx.AsyncClient(base_url=server.url, headers={"connection": "close"}) as http:
        await push(http, *(A | {"rollout_id": name} for name in ("sealed", "retired", "lost")))
        sealed = await seal(http, "sealed", reward=1)
        await retire(http, await seal(http, "retired"))
        await push(http, A, delta(C, "b", 5), event("lost", "x", rollout_id="lost"))
        server.restart()
        assert outcome(await push(http, A, B, A | {"rollout_id": "retired"})) == (200, 1, 2, [])
        assert verdict(await seal(http)) == [3, 5, 7]
        assert outcome(await push(http, B | {"rollout_id": "sealed"})) == (409, 0, 0, ["rollout_sealed"])
        assert (await seal(http, "sealed")).json() == sealed.json()
        assert verdict(await seal(http, "lost")) == ["call_lost"]
        assert (await seal(http, "retired")).status_code == 410


async def test_a_rollout_of_1000_turns_seals_in_both_formats(http):
    records = list(chat(1000))
    assert outcome(await push(http, *reversed(records), media_type=MSGPACK)) == (200, 1000, 0, [])
    assert verdict(await seal(http)) == list(range(5000, 6000))
    reply = await http.get("/v1/rollouts/r/trajectory", headers={"accept": MSGPACK})
    for item, record in zip(msgpack.unpackb(reply.content)["response"]["output"], records, strict=True):
        assert item["prompt_token_ids"]["data"] == np.array(record["prompt_token_ids"], "<i4").tobytes()
