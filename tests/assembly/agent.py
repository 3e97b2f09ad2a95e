"""A simulated agent that remembers what it really did: which reply each call continued, and which it threw away.

To add a behaviour, give it a rate in `Habits` and act on it in `Agent`.
"""

from __future__ import annotations

import dataclasses
import random
from dataclasses import dataclass

IMAGES = (1000, 1001)  # two tokens to the agent; one placeholder id, and a digest, in the records
SIDE_CALL_MARK = [77, 78]


@dataclass(frozen=True)
class Habits:
    """How often, per turn, an agent does each thing."""

    retry: float
    rollback: float
    fork: float
    subagent: float
    drift: float
    empty: float
    cancel: float
    side_call: float
    unflagged_title: float
    rerun: float
    lose: float
    image: float

    @classmethod
    def draw(cls, rng: random.Random) -> Habits:
        # Each agent has a few strong habits: with all of them at once nearly every rollout would be masked.
        rates = {field.name: rng.choice([0, 0, 0.3]) for field in dataclasses.fields(cls)}
        return cls(**rates | {"lose": rng.choice([0] * 7 + [0.2])})


@dataclass(eq=False)
class Request:
    """A prompt that the agent built. Retries share one; two that merely hold equal tokens are a coincidence."""

    prompt: list[int]
    previous: Call | None = None  # the reply that the agent believes it is continuing


@dataclass(eq=False)
class Call:
    id: str
    request: Request
    generation: list[int]
    logprobs: list[float]  # no value occurs twice in a rollout, so a logprob names its token
    finished_at: float
    fate: str  # "kept", "discarded", "cancelled" or "side_call"
    captured: bool

    @property
    def prompt(self) -> list[int]:
        return self.request.prompt

    @property
    def sequence(self) -> list[int]:
        return self.prompt + self.generation

    @property
    def is_reply(self) -> bool:
        """The agent got it, as part of the task, and it was captured."""
        return self.captured and self.fate in ("kept", "discarded")

    @property
    def can_train(self) -> bool:
        return self.is_reply and bool(self.generation)

    def is_prefix_of(self, other: Call) -> bool:
        return other.prompt[: len(self.sequence)] == self.sequence

    @property
    def parent(self) -> Call | None:
        """The latest reply in this call's real history that its prompt still holds token for token."""
        earlier = self.request.previous
        while earlier and not (earlier.can_train and earlier.is_prefix_of(self)):
            earlier = earlier.request.previous
        return earlier

    @property
    def lineage(self) -> list[Call]:
        """The calls that can train, from the root to this one."""
        parent = self.parent
        return (parent.lineage if parent else []) + ([self] if self.can_train else [])


class Agent:
    """Runs one rollout when made. `calls` is in the order they finished; `terminal` is the reply that was scored."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.habits = Habits.draw(rng)
        self.vocabulary = rng.choice([2, 3, 5, 30])
        self.calls: list[Call] = []
        self.marks_side_calls = self.does(0.25)
        task = Request(self.shown(1, 3))
        if self.does(self.habits.rerun):
            self.explore(task, turns=rng.randint(1, 3))
        self.terminal = self.converse(task, turns=rng.randint(1, 5), depth=0)

    def does(self, rate: float) -> bool:
        return self.rng.random() < rate

    def tokens(self, fewest: int, most: int) -> list[int]:
        return self.rng.choices(range(self.vocabulary), k=self.rng.randint(fewest, most))

    def shown(self, fewest: int, most: int) -> list[int]:
        return [self.rng.choice(IMAGES) if self.does(self.habits.image) else t for t in self.tokens(fewest, most)]

    def ask(self, request: Request, fate: str = "kept") -> Call:
        if fate == "side_call" and self.marks_side_calls:
            request.prompt += SIDE_CALL_MARK
        number = len(self.calls) + 1
        generation = [] if self.does(self.habits.empty) else self.tokens(1, 3)
        logprobs = [-(number + index / 4) for index in range(len(generation))]
        captured = self.does(0.5) if fate == "cancelled" else not self.does(self.habits.lose)
        call_id = f"c{self.rng.randrange(100):02}-{number}"  # ids must not give the order away
        self.calls.append(Call(call_id, request, generation, logprobs, float(number), fate, captured))
        return self.calls[-1]

    def follow(self, reply: Call) -> Request:
        history = reply.sequence
        if self.does(self.habits.drift):
            position = self.rng.randrange(len(history))
            history[position : position + 1] = self.shown(0 if len(history) > 1 else 1, 2)
        return Request(history + self.shown(0, 2), previous=reply)

    def converse(self, request: Request, turns: int, depth: int) -> Call:
        for _ in range(turns):
            reply = self.take_turn(request)
            self.digress(reply, depth)
            request = self.follow(reply)
        return reply

    def take_turn(self, request: Request) -> Call:
        if self.does(self.habits.cancel):
            self.ask(request, "cancelled")
        while self.does(self.habits.retry):
            self.ask(request, "discarded")
        if self.does(self.habits.rollback):
            self.explore(request, turns=2)
        reply = self.ask(request)
        if self.does(self.habits.cancel):
            self.ask(request, "cancelled")  # timed out, and finished after its replacement
        if self.does(self.habits.retry / 2):
            self.explore(request, turns=self.rng.randint(1, 2))  # tried again, and preferred the first reply
        return reply

    def explore(self, request: Request, turns: int) -> None:
        """Goes down a branch, and throws it away."""
        for _ in range(turns):
            request = self.follow(self.ask(request, "discarded"))

    def digress(self, reply: Call, depth: int) -> None:
        if self.does(self.habits.rollback / 2):
            self.explore(self.follow(reply), turns=self.rng.randint(1, 2))
        if depth < 2 and self.does(self.habits.fork):
            self.converse(self.follow(reply), self.rng.randint(1, 2), depth + 1)
        if depth < 2 and self.does(self.habits.subagent):
            self.converse(Request(self.tokens(2, 4)), self.rng.randint(1, 2), depth + 1)
        for rate, fate in ((self.habits.side_call, "side_call"), (self.habits.unflagged_title / 2, "discarded")):
            if self.does(rate):
                self.ask(self.follow(reply) if self.does(0.5) else Request(self.tokens(2, 4)), fate)
