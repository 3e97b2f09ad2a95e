"""Single rollouts of awkward shapes and sizes, none of which has a target."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.workloads import VOCABULARY, Call, Rollout, Workload, expected_sample, generate


@dataclass(frozen=True, slots=True)
class Shape:
    title: str
    make: Callable[[int], Rollout]  # from a seed
    mode: str = "single"
    reversed: bool = False


def chain(turns: int, first_prompt: int, generated: int, added: int, drift_every: int = 0) -> Callable[[int], Rollout]:
    workload = Workload("", turns, first_prompt, generated, added, at_once=1, drift_every=drift_every)
    return lambda seed: generate(workload, seed)[0]


def forks(seed: int) -> Rollout:
    rng = np.random.default_rng(seed)
    trunk = chain(9, 1777, 151, 97)(seed)
    shared, leaves = trunk.expected[0].token_ids, []
    for number in range(256):
        prompt = np.concatenate([shared, [number], rng.integers(VOCABULARY, size=83)], dtype=np.int32)
        generation = rng.integers(VOCABULARY, size=139, dtype=np.int32)
        leaves.append(Call(f"f{number:03}", prompt, generation, -rng.random(139, np.float32), {}))
    chains = [[*trunk.calls, leaves[0]], *([leaf] for leaf in leaves[1:])]
    return Rollout(trunk.calls + leaves, [expected_sample(calls, None) for calls in chains])


SHAPES = {
    "tiny": Shape("3 turns, 258 tokens", chain(3, 97, 41, 19)),
    "middling": Shape("57 turns, 45,000 tokens", chain(57, 3001, 233, 517)),
    "reverse": Shape("The same, last call first", chain(57, 3001, 233, 517), reversed=True),
    "tenfold": Shape("570 turns, 430,000 tokens", chain(570, 3001, 233, 517)),
    "calls": Shape("10,000 calls, 240,000 tokens", chain(10_000, 307, 11, 13)),
    "calls-reverse": Shape("The same, last call first", chain(10_000, 307, 11, 13), reversed=True),
    "breaks": Shape("A break at each of 500 turns: 500 samples, 12M tokens", chain(500, 701, 53, 43, 1), "forest"),
    "forks": Shape("A 256-way fork: 256 samples, 1M tokens", forks, "forest"),
}
