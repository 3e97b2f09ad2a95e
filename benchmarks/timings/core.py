"""The main job: push and seal."""

from collections.abc import AsyncIterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

from benchmarks import targets
from benchmarks.harness import ours
from benchmarks.harness.report import Row, milliseconds
from benchmarks.harness.rounds import Figures, Options, Round, Stopwatch, medians
from benchmarks.harness.workloads import AGENT, LONG, SHORT, Rollout, Workload, generate, one_rollout
from rollstitch import AsyncClient


async def core(options: Options) -> AsyncIterator[Row]:
    """Push and seal, beside NeMo Gym and verifiers."""
    for workload in options.chosen(SHORT, AGENT, LONG):
        rollouts = generate(workload, options.seed)
        async with ours.connected(options.new_store()) as client:
            sides = {"ours": partial(ours.push_and_seal, client, workload, rollouts)}
            figures = await medians(sides | _installed_peers(workload, rollouts, options), options.repeats)
        for (phase, peer), target in targets.CORE.items():
            name, mine = f"{phase} `{workload.name}`, against {peer}", figures["ours"][phase]
            if peer in figures:
                theirs = figures[peer][phase]
                yield Row(name, milliseconds(mine), milliseconds(theirs), theirs / mine, target[workload.name])
            else:
                yield Row(name, milliseconds(mine), f"skipped: {peer} is not installed")


def _installed_peers(workload: Workload, rollouts: list[Rollout], options: Options) -> dict[str, Round]:
    peers = {}
    if find_spec("nemo_gym"):
        from benchmarks.peers import gym

        peers["NeMo Gym"] = gym.prepare(workload, rollouts, options.new_store())
    if find_spec("verifiers"):
        from benchmarks.peers import verifiers

        peers["verifiers"] = verifiers.prepare(rollouts)
    return peers


async def growth(options: Options) -> AsyncIterator[Row]:
    """The seal of `long` at ten times the turns."""
    rollouts = {f"{turns:,}": one_rollout(LONG, options.seed, turns=turns) for turns in (100, 1000, 10_000)}
    async with ours.connected(options.new_store()) as client:
        sides = {turns: partial(_seal, client, rollout) for turns, rollout in rollouts.items()}
        figures = await medians(sides, options.repeats)
    for fewer, more in pairwise(rollouts):
        before, after = figures[fewer]["seal"], figures[more]["seal"]
        name = f"seal `long` at {more} turns, against {fewer}"
        yield Row(name, milliseconds(after), milliseconds(before), after / before, targets.TENFOLD)


async def _seal(client: AsyncClient, rollout: Rollout) -> Figures:
    rollout_id = await ours.load(client, rollout)
    watch = Stopwatch(1)
    with watch.phase("seal"):
        trajectories = await ours.seal(client, LONG, [rollout_id])
    ours.check_trajectories([rollout], trajectories)
    return watch.figures


async def redis(options: Options) -> AsyncIterator[Row]:
    """Push and seal on Redis, against the embedded store. Both sync every write to the same disk."""
    from benchmarks.harness.redis import one_server

    for workload in options.chosen(SHORT, AGENT, LONG):
        rollouts = generate(workload, options.seed)
        with one_server(options.new_store()) as deployment:
            async with ours.connected(deployment.url) as on_redis, ours.connected(options.new_store()) as embedded:
                clients = {"redis": on_redis, "embedded": embedded}
                sides = {name: partial(ours.push_and_seal, each, workload, rollouts) for name, each in clients.items()}
                figures = await medians(sides, options.repeats)
        for phase in ("push", "seal"):
            mine, baseline = figures["redis"][phase], figures["embedded"][phase]
            name = f"{phase} `{workload.name}` on Redis, against the embedded store"
            yield Row(name, milliseconds(mine), milliseconds(baseline), mine / baseline, targets.REDIS)
