"""A store small enough to work out on paper. Every rollout starts from the prompt [1]; A, B and C are families.

task  rollout  reward  step 0  step 1
sum   r1        1      A                a tie with r2
      r2        1      B       B
      r3        0      A                and a call of C that was cancelled
neg   r4       -1      A                a negative best
      r5       -2      B                stopped by its length
gap   r6        0.5    A
      r7        1      B       B        masked, as a call of B never came back: step 1 has no gain
"""

from tests.support import call, event


def of(family):
    return {"metadata": {"family": family}}


ROLLOUTS = {
    "r1": ("sum", 1, [call("a", [1], [2], **of("A"))]),
    "r2": ("sum", 1, [call("a", [1], [3], **of("B")), call("b", [1, 3, 4], [5], **of("B"))]),
    "r3": ("sum", 0, [call("a", [1], [6], **of("A")), event("begin", "x", **of("C")), event("cancel", "x")]),
    "r4": ("neg", -1, [call("a", [1], [2], **of("A"))]),
    "r5": ("neg", -2, [call("a", [1], [3], finish_reason="length", **of("B"))]),
    "r6": ("gap", 0.5, [call("a", [1], [2], **of("A"))]),
    "r7": (
        "gap",
        1,
        [call("a", [1], [3], **of("B")), call("b", [1, 3, 4], [5], **of("B")), event("begin", "c", **of("B"))],
    ),
}


async def add(client, rollout_id, records, **facts):
    report = await client.push_many([record | {"rollout_id": rollout_id} for record in records])
    assert not report.rejected
    return await client.seal(rollout_id, **facts)


async def fill(client, order=ROLLOUTS):
    trajectories = []
    for rollout_id in order:
        task, reward, records = ROLLOUTS[rollout_id]
        sample = {"source_manifest": "tasks-v1", "sample_index": ["sum", "neg", "gap"].index(task), "sample_key": task}
        trajectories.append(await add(client, rollout_id, records, task_id=task, reward=reward, metadata=sample))
    return trajectories


def cells(table, *columns):
    return [tuple(row[column] for column in columns) for row in table.rows()]
