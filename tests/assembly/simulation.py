"""Turns a simulated agent's calls into the records that its model servers would send, shuffled."""

import random
import zlib

from tests.assembly.agent import IMAGES, SIDE_CALL_MARK, Agent, Call
from tests.assembly.routing import image
from tests.support import call as capture
from tests.support import event

PLACEHOLDER = 99


def as_ids(tokens: list[int]) -> list[int]:
    return [PLACEHOLDER if token in IMAGES else token for token in tokens]


def as_seen(sample) -> list[int]:
    """A sample's tokens as the agent knows them, with each image in its placeholder's place."""
    tokens = sample.token_ids.tolist()
    for span in sample.media:
        tokens[span["offset"]] = int(span["digest"])
    return tokens


def shared(one: list[int], other: list[int]) -> int:
    return max(length for length in range(len(one) + 1) if one[:length] == other[:length])


def expert_after(prefix: list[int]) -> int:
    return 200 + zlib.crc32(str(prefix).encode()) % 312  # never a call's number, which stands beside it


class Simulation:
    """One rollout, fixed by its seed: what happened (`calls`, `terminal`) and what was reported (`records`)."""

    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        agent = Agent(rng)
        self.seed, self.calls, self.terminal = seed, agent.calls, agent.terminal
        self.timed, self.sends_deltas, self.sends_begin = (rng.random() < 0.5 for _ in range(3))
        share = rng.choice([0, 0, 0.5, 1])
        self.stating_parents = {call for call in self.calls if call.request.previous and rng.random() < share}
        self.sends_routes = rng.random() < 0.4
        self.exclude = rng.choice([None, {"models": ["helper"]}, {"call_ids": self.side_call_ids}])
        if agent.marks_side_calls:
            self.exclude = {"prompt_contains": [SIDE_CALL_MARK]}
        self.full_records = [self.full_record(call) for call in self.calls if call.captured]
        self.records = [record for call in self.calls for record in (*self.events(call), *self.captures(call))]
        rng.shuffle(self.records)

    @property
    def side_call_ids(self) -> list[str]:
        return [call.id for call in self.calls if call.fate == "side_call" and call.captured]

    def full_record(self, call: Call) -> dict:
        record = capture(call.id, as_ids(call.prompt), call.generation, generation_log_probs=call.logprobs)
        if media := [image(offset, str(token)) for offset, token in enumerate(call.prompt) if token in IMAGES]:
            record["media"] = media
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
            record |= {"model": "helper", "side_call": not self.exclude}
        return record | self.routes(call) if self.sends_routes else record

    def routes(self, call: Call) -> dict:
        """A row names its prefix and its call. Those that an earlier call of the model covered may be left out."""
        number, start = self.calls.index(call), 0
        lenders = [other for other in self.calls[:number] if other.captured and other.fate != "side_call"]
        if call.fate != "side_call" and number % 4:
            start = max((shared(call.prompt[:-1], other.sequence[:-1]) for other in lenders), default=0)
        rows = [[[expert_after(call.sequence[: i + 1]), number]] for i in range(start, len(call.sequence) - 1)]
        return {"routed_experts": rows, "routed_experts_start": start}

    def captures(self, call: Call) -> list[dict]:
        copies = self.rng.choice([1, 1, 1, 2]) if call.captured else 0
        return [self.full_record(call) | self.compression(call) for _ in range(copies)]

    def compression(self, call: Call) -> dict:
        """The prompt as a delta on any earlier call that begins alike, related or not."""
        earlier = [other for other in self.calls[: self.calls.index(call)] if other.captured]
        if not (self.sends_deltas and earlier):
            return {}
        base = self.rng.choice(earlier[-3:])
        length = shared(call.prompt, base.sequence)
        delta = {
            "prompt_token_ids": as_ids(call.prompt[length:]),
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
