"""Push and seal beside the peers. A ratio is how many times as fast we are."""

from collections.abc import AsyncIterator
from functools import partial

from benchmarks.command import Options
from benchmarks.report import Row, Target, milliseconds
from benchmarks.sides import ours
from benchmarks.timing import Round, medians
from benchmarks.workloads import Rollout, Workload, generate

TARGETS = {
    ("push", "NeMo Gym"): {"short": Target(6, 20), "agent": Target(3, 6), "long": Target(0.5, 2)},
    ("seal", "NeMo Gym"): {"short": Target(4, 15), "agent": Target(20, 50), "long": Target(200, 1000)},
    ("seal", "verifiers"): {"short": Target(1, 2), "agent": Target(2, 4), "long": Target(2, 6)},
}


async def measure(options: Options) -> AsyncIterator[Row]:
    for workload in options.workloads:
        rollouts = generate(workload, options.seed)
        peers = _peers(workload, rollouts, options) if options.peers else {}
        async with ours.connected(options.new_store()) as client:
            sides = {"ours": partial(ours.push_and_seal, client, workload, rollouts), **peers}
            figures = await medians(sides, options.repeats)
        for (phase, peer), targets in TARGETS.items():
            our_time = figures["ours"][phase]
            peer_time = figures[peer][phase] if peers else None
            yield Row(
                f"{phase} `{workload.name}`, against {peer}",
                milliseconds(our_time),
                milliseconds(peer_time) if peer_time else "",
                peer_time / our_time if peer_time else None,
                targets[workload.name],
            )


def _peers(workload: Workload, rollouts: list[Rollout], options: Options) -> dict[str, Round]:
    from benchmarks.sides import gym, verifiers  # here, so that --no-peers runs without them

    return {"NeMo Gym": gym.prepare(workload, rollouts, options.new_store()), "verifiers": verifiers.prepare(rollouts)}
