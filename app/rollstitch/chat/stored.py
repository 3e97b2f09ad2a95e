"""An example for each trained turn of a run's sealed rollouts, one rollout at a time. It runs in worker threads."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from rollstitch.chat.requests import RolloutExample, RolloutExamplesRequest, RolloutReport, Split
from rollstitch.chat.rollouts import Candidate, choose, leave_out
from rollstitch.errors import Conflict, Gone, NotFound, TooLarge
from rollstitch.ledger.head import Head
from rollstitch.records.requests import Selection
from rollstitch.service.catalog import pages, scan_for
from rollstitch.service.rollout import Rollout
from rollstitch.service.seal import Snapshot
from rollstitch.service.service import Service
from rollstitch.store.protocol import Key
from rollstitch.wire.encoding import LazyMap

_CAUSES = {Gone: "retired", TooLarge: "too_large"}


class RolloutExampleStream:
    """Made on the event loop. ``report`` is complete once the examples have all been read."""

    def __init__(
        self, service: Service, run: str, request: RolloutExamplesRequest, decode: Callable[[list[int]], str] | None
    ) -> None:
        self.report = RolloutReport()
        self._service, self._run, self._request, self._decode = service, run, request, decode
        self._loop = asyncio.get_running_loop()

    def __iter__(self) -> Iterator[RolloutExample]:
        report, tasks = self.report, set()
        for candidate, split in choose(self._candidates(), self._request, report):
            try:
                for example in self._examples(candidate, split):
                    report.examples[split] += 1
                    yield example
            except _LeftOut as cause:
                leave_out(report, cause.code)
            except (Conflict, NotFound, TooLarge) as error:
                leave_out(report, _CAUSES.get(type(error), "changed"))
            else:
                report.used += 1
                report.tasks[split] += candidate.task not in tasks
                tasks.add(candidate.task)

    def _candidates(self) -> Iterator[Candidate]:
        selection = Selection(**{name: value for name, value in self._request if name in Selection.model_fields})
        for page in pages(self._service.store, scan_for(self._run, selection)):
            yield from (_candidate(found.rollout_id, Head.read(found.head)) for found in page)

    def _examples(self, candidate: Candidate, split: Split) -> Iterator[RolloutExample]:
        def look(rollout: Rollout) -> Snapshot:
            head = rollout.with_arrays()
            if head.mask_codes:
                raise _LeftOut("masked", "it was masked after it was chosen")
            if _candidate(candidate.rollout_id, head) != candidate:
                raise Conflict("fact_conflict", "it changed after it was chosen")
            return service.sealer.look(head.view, rollout)

        service, decode = self._service, self._decode
        looking = service.lane.run(Key(self._run, candidate.rollout_id), look)
        snapshot = asyncio.run_coroutine_threadsafe(looking, self._loop).result()
        if snapshot.verdict.ending not in (None, "completed"):  # a head of format 1 does not say
            raise _LeftOut(str(snapshot.verdict.ending), "it did not run to its end")
        lengths = (call.length for plan in snapshot.verdict.plans for call in plan)
        service.sealer.limits.require_expandable(lengths, "samples")
        for sample in _samples(service.delivery.one(snapshot)):
            for turn in sample["turns"]:
                prompt, generation = sample["token_ids"][: turn.start], sample["token_ids"][turn.start : turn.end]
                yield RolloutExample(
                    split=split,
                    rollout_id=candidate.rollout_id,
                    model_call_id=turn.model_call_id,
                    task_id=candidate.task_id,
                    group_id=candidate.group_id,
                    reward=candidate.reward,
                    prompt_token_ids=prompt,
                    generation_token_ids=generation,
                    problem=decode(prompt.tolist()) if decode else None,
                    answer=decode(generation.tolist()) if decode else None,
                )


class _LeftOut(Conflict):
    pass


def _candidate(rollout_id: str, head: Head) -> Candidate:
    fact = head.facts.get
    return Candidate(
        rollout_id, head.state, bool(head.mask_codes), fact("reward"), fact("group_id"), fact("task_id"), head.ending
    )


def _samples(delivered: Any) -> Iterable[Mapping[str, Any]]:
    """The fields of each checked sample. A large trajectory is delivered lazily."""
    is_lazy = isinstance(delivered, LazyMap)
    trajectory = delivered if is_lazy else vars(delivered)
    if trajectory["mask_sample"]:
        raise _LeftOut("masked", "its samples failed their check")
    samples: Iterable[Mapping[str, Any]] = trajectory["samples"].items if is_lazy else map(vars, trajectory["samples"])
    return samples
