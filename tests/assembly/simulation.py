"""Turns a simulated agent's calls into the records that its model servers would send, shuffled."""

import random

from tests.assembly.agent import Agent, Call
from tests.support import call as capture
from tests.support import event


class Simulation:
    """One rollout, fixed by its seed: what happened (`calls`, `terminal`) and what was reported (`records`)."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        agent = Agent(rng)
        self.seed, self.calls, self.terminal = seed, agent.calls, agent.terminal
        self.timed, self.sends_deltas, self.sends_begin = (rng.random() < 0.5 for _ in range(3))
        share = rng.choice([0, 0, 0.5, 1])
        self.stating_parents = {call for call in self.calls if call.request.previous and rng.random() < share}
        self.full_records = [self.full_record(call) for call in self.calls if call.captured]
        self.records = [record for call in self.calls for record in (*self.events(call), *self.captures(call))]
        rng.shuffle(self.records)

    def full_record(self, call: Call) -> dict:
        record = capture(call.id, call.prompt, call.generation, generation_log_probs=call.logprobs)
        record["top_logprobs"] = {
            "ids": call.generation,
            "logprobs": call.logprobs,
            "counts": [1] * len(call.generation),
        }
        if self.timed:
            record["created_at"] = call.finished_at
        if call in self.stating_parents:
            record["parent_call_id"] = call.request.previous.id
        if call.fate == "side_call":
            record["side_call"] = True
        return record

    def captures(self, call: Call) -> list[dict]:
        copies = self.rng.choice([1, 1, 1, 2]) if call.captured else 0
        return [self.full_record(call) | self.compression(call) for _ in range(copies)]

    def compression(self, call: Call) -> dict:
        """The prompt as a delta on any earlier call that begins alike, related or not."""
        earlier = [other for other in self.calls[: self.calls.index(call)] if other.captured]
        if not (self.sends_deltas and earlier):
            return {}
        base = self.rng.choice(earlier[-3:])
        length = max(n for n in range(len(call.prompt) + 1) if base.sequence[:n] == call.prompt[:n])
        delta = {
            "prompt_token_ids": call.prompt[length:],
            "prompt_base": {"model_call_id": base.id, "length": length},
        }
        return delta if length else {}

    def events(self, call: Call) -> list[dict]:
        kinds = ["begin"] if self.sends_begin else []
        if call.fate == "cancelled":
            kinds.append("cancel")
        elif not call.captured and self.rng.random() < 0.5:
            kinds.append("lost")
        return [event(kind, call.id) for kind in kinds]

    @property
    def shows_a_loss(self) -> bool:
        """Some record mentions a call that the agent got and nobody captured."""
        mentioned = {record.get(field) for record in self.records for field in ("model_call_id", "parent_call_id")}
        return any(not call.captured and call.fate != "cancelled" and call.id in mentioned for call in self.calls)

    def possible_parents(self, call: Call) -> list[Call]:
        """Whom the records let `call` continue."""
        if call in self.stating_parents and call.request.previous is call.parent:
            return [call.parent]
        prefixes = [other for other in self.calls if other.can_train and other.is_prefix_of(call)]
        longest = max((len(other.sequence) for other in prefixes), default=0)
        return [other for other in prefixes if len(other.sequence) == longest]

    @property
    def has_coincidence(self) -> bool:
        """By chance a prompt spells out a reply that it did not continue, or equals an unrelated prompt."""
        replies = [call for call in self.calls if call.is_reply]
        if len({call.request for call in replies}) != len({tuple(call.prompt) for call in replies}):
            return True
        return any(call.parent not in (self.possible_parents(call) or [None]) for call in replies)
