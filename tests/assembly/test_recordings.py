"""Real rollouts get the verdicts that their scripts imply, and deliver exactly what was recorded."""

import random

import msgpack
import numpy as np
import pytest

from rollstitch import assemble
from tests.assembly.exactness import assert_exact
from tests.assembly.recordings import (
    RECORDS,
    TRUTH,
    discarded_retries,
    expected_reasons,
    records_of,
    scored_chain,
    true_parents,
)
from tests.assembly.verdicts import dispositions, parents, reasons

ORDERS = {
    "as finished": sorted(RECORDS, key=lambda record: record["created_at"]),
    "reversed": sorted(RECORDS, key=lambda record: -record["created_at"]),
    "shuffled": random.Random(0).sample(RECORDS, len(RECORDS)),
}
MSGPACK = "application/msgpack"


def facts(rollout_id, named):
    truth = TRUTH[rollout_id]
    return {"reward": truth["reward"]} | ({"terminal_call_id": truth["terminal_call_id"]} if named else {})


def assert_verdict(trajectory, mode, named):
    rollout_id = trajectory.rollout_id
    expected = expected_reasons(rollout_id, mode, named)
    assert (reasons(trajectory), trajectory.mask_sample) == (expected, bool(expected)), rollout_id
    assert assert_exact(trajectory, RECORDS) == ([] if expected else scored_chain(rollout_id)), rollout_id
    assert trajectory.reward == TRUTH[rollout_id]["reward"]


def test_the_expectations_cover_delivery_and_each_kind_of_doubt():
    verdicts = {frozenset(expected_reasons(rollout_id, "single", named=False)) for rollout_id in TRUTH}
    assert verdicts >= {
        frozenset(),
        *(frozenset([code]) for code in ("multiple_roots", "multiple_chains", "unresolved_retry")),
    }


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("mode", ["single", "terminal"])
def test_every_recording_gets_its_verdict_without_a_server(mode, named, order):
    for rollout_id in TRUTH:
        records = [record for record in ORDERS[order] if record["rollout_id"] == rollout_id]
        assert_verdict(assemble(records, mode=mode, **facts(rollout_id, named)), mode, named)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("named", [True, False])
async def test_every_recording_gets_its_verdict_through_the_client(client, named, order):
    assert (await client.push_many(ORDERS[order])).accepted == len(RECORDS)
    rollouts = [{"rollout_id": rollout_id, **facts(rollout_id, named)} for rollout_id in TRUTH]
    for mode in ("single", "terminal"):
        trajectories = await client.seal_batch(rollouts, mode=mode)
        assert [trajectory.rollout_id for trajectory in trajectories] == list(TRUTH)
        for trajectory in trajectories:
            assert_verdict(trajectory, mode, named)


class Fields(dict):
    """A reply's map, read as a trajectory is: by attribute, with its lists of numbers as arrays."""

    def __getattr__(self, name):
        value = self[name]
        if name in ("logprobs", "token_ids", "loss_mask", "ids", "counts"):
            if isinstance(value, dict):
                return np.frombuffer(value["data"], np.dtype(value["dtype"]).newbyteorder("<")).reshape(value["shape"])
            return np.array(value, np.float32 if name == "logprobs" else None)
        return value


async def post_json(http, path, body):
    return (await http.post(path, json=body)).raise_for_status().json(object_hook=Fields)


async def post_msgpack(http, path, body):
    reply = await http.post(path, content=msgpack.packb(body), headers={"content-type": MSGPACK})
    return msgpack.unpackb(reply.raise_for_status().content, object_hook=Fields)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("post", [post_json, post_msgpack])
async def test_every_recording_gets_its_verdict_over_plain_http(http, post, named, order):
    assert (await post(http, "/v1/captures", ORDERS[order])).accepted == len(RECORDS)
    rollouts = [{"rollout_id": rollout_id, **facts(rollout_id, named)} for rollout_id in TRUTH]
    for mode in ("single", "terminal"):
        reply = await post(http, "/v1/batches", {"rollouts": rollouts, "mode": mode, "format": "samples"})
        assert [trajectory.rollout_id for trajectory in reply.trajectories] == list(TRUTH)
        for trajectory in reply.trajectories:
            assert_verdict(trajectory, mode, named)


@pytest.mark.parametrize("mode", ["forest", "per_request"])
async def test_a_forest_delivers_every_generated_token_once_except_abandoned_retries(client, mode):
    await client.push_many(RECORDS)
    rollouts = [{"rollout_id": rollout_id, **facts(rollout_id, named=True)} for rollout_id in TRUTH]
    for rollout_id, trajectory in zip(TRUTH, await client.seal_batch(rollouts, mode=mode), strict=True):
        lengths = {record["model_call_id"]: len(record["generation_token_ids"]) for record in records_of(rollout_id)}
        abandoned = {call_id for call_id, found in dispositions(trajectory).items() if found == "abandoned_retry"}
        assert abandoned == discarded_retries(rollout_id)
        trained = assert_exact(trajectory, RECORDS)
        assert set(trained) == lengths.keys() - abandoned
        assert parents(trajectory).items() >= true_parents(rollout_id).items()
        assert trajectory.metrics.generated_tokens_captured == sum(lengths.values())
        assert trajectory.metrics.generated_tokens_delivered == sum(lengths[call_id] for call_id in trained)
