"""A worker's part in a seal: it judges a snapshot, and builds and checks its tree.

The whole tree is checked before any of it is sent, because one failure masks it all. If there is no room to keep it, it
is built again as it is written. Flat samples are made from it one at a time.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec import Struct, field

from rollstitch.assembly.deliver import Identity, Masked, trajectory_of, tree_of
from rollstitch.assembly.exclusion import Decode, combined, excluded_calls
from rollstitch.assembly.reasons import reason
from rollstitch.assembly.verdict import Verdict, judge
from rollstitch.errors import Conflict, RollstitchError, TooLarge
from rollstitch.ledger import rows
from rollstitch.records.requests import Exclude, Facts, View
from rollstitch.records.sample import Branch, Sample, samples_of
from rollstitch.records.trajectory import MaskReason, Trajectory
from rollstitch.service.limits import Limits
from rollstitch.service.payloads import PayloadReader
from rollstitch.service.public import published
from rollstitch.service.snapshots import Publish, Snapshot
from rollstitch.store.protocol import Store

KEPT_BYTES = 64 * 2**20  # of trees, by one worker at a time


class Delivery(Struct):
    trajectory: Trajectory  # without its tokens
    view: View
    size: int = 0  # in memory, roughly, in bytes
    reply_size: int = 0  # likewise, in its view's format
    sample_count: int = 0
    spelt_out_tokens: int = 0  # if each call that trains came with its whole prompt
    kept: list[Branch] = field(default_factory=list)
    rebuild: Callable[[], list[Branch]] | None = None  # if there was no room to keep it
    first_prompt: Hashable = None
    epoch: int = 0
    publish: Publish | None = None  # what must be committed before it is sent

    def tree(self) -> list[Branch]:
        return self.rebuild() if self.rebuild else self.kept

    def samples(self) -> Iterator[Sample]:
        return samples_of(self.tree())


@dataclass(frozen=True, slots=True)
class Judge:
    limits: Limits
    default_exclude: Exclude | None
    decode: Decode | None

    def deliver(
        self, store: Store, snapshots: Sequence[Snapshot | RollstitchError]
    ) -> list[Delivery | RollstitchError]:
        """Each step runs over them all, which keeps its code in the CPU's cache."""
        found = [each for each in snapshots if isinstance(each, Snapshot)]
        reader, room = PayloadReader(store), KEPT_BYTES
        reader.read_ahead([(each.key, each.epoch, each.ledger) for each in found])
        verdicts = [self._verdict(each, each.view) for each in found]
        results: list[Delivery | RollstitchError] = []
        for snapshot, verdict in zip(found, verdicts, strict=True):
            try:
                results.append(delivery := self._deliver(snapshot, verdict, reader, room))
                room -= delivery.size
            except (Conflict, TooLarge) as refusal:
                results.append(refusal.with_traceback(None))
        for snapshot, verdict, result in zip(found, verdicts, results, strict=True):
            if isinstance(result, Delivery) and snapshot.has_news:
                result.publish = self.publication(snapshot, verdict if snapshot.is_first_view else None)
        in_turn = iter(results)
        return [next(in_turn) if isinstance(each, Snapshot) else each for each in snapshots]

    def publication(self, snapshot: Snapshot, verdict: Verdict | None = None) -> Publish:
        """``verdict`` is the one under the first seal's view, if it is at hand."""
        head = snapshot.head
        verdict = verdict or self._verdict(snapshot, head.view if head.mode else snapshot.view)
        if head.late_reasons:
            verdict = verdict.masked([MaskReason(**rows.MASK_REASON.named(row)) for row in head.late_reasons])
        return Publish(snapshot.key, snapshot.mark, head, published(head, verdict, snapshot.ledger))

    def _verdict(self, snapshot: Snapshot, view: View) -> Verdict:
        head, facts = snapshot.head, Facts(**snapshot.head.facts)
        if head.excluded is None and (facts.exclude or self.default_exclude):
            exclude = combined(self.default_exclude, facts.exclude)
            head.excluded = excluded_calls(snapshot.ledger, exclude, self.decode)
        head.excluded = head.excluded or []
        verdict = judge(snapshot.ledger, facts, view, head.excluded)
        return verdict.masked([reason("timed_out")]) if head.timed_out else verdict

    def _deliver(self, snapshot: Snapshot, verdict: Verdict, reader: PayloadReader, room: int) -> Delivery:
        key, head, view = snapshot.key, snapshot.head, snapshot.view
        self.limits.require_deliverable(verdict)
        identity = Identity(key.rollout_id, head.attempt, head.snapshot_id, head.version, head.facts)
        build = partial(tree_of, verdict, identity, partial(reader.read, key, snapshot.epoch))
        try:
            tree = build()
            delivery = Delivery(trajectory_of(verdict, identity), view)
        except Masked as masked:
            if snapshot.is_first_view and masked.reason.code not in head.mask_codes:
                head.late_reasons, head.is_stale = [*head.late_reasons, rows.MASK_REASON.row_of(masked.reason)], True
            tree, delivery = [], Delivery(trajectory_of(verdict.masked([masked.reason]), identity), view)
        if tree:
            first = verdict.plans[0][0]
            delivery.first_prompt = first.prompt_digest, first.prompt_length, *first.media
            delivery.spelt_out_tokens = sum([call.length for call in verdict.training])
        if tree and view.format != "none":
            delivery.sample_count = len(tree)
            delivery.size, delivery.reply_size = _sizes(tree, view)
            delivery.kept, delivery.rebuild = (tree, None) if delivery.size <= room else ([], build)
        delivery.size += snapshot.ledger.size
        delivery.epoch = snapshot.epoch
        return delivery


def _sizes(tree: list[Branch], view: View) -> tuple[int, int]:
    """In memory, where one flat sample at a time is beside the tree, and in the reply."""
    held = [_size_of(branch, len(branch.token_ids)) for branch in tree]
    if view.format == "tree" or len(tree) == 1:
        return sum(held), sum(held)
    flat = [_size_of(branch, branch.length) for branch in tree]
    return sum(held) + max(flat), sum(flat)


def _size_of(branch: Branch, length: int) -> int:
    per_token, entries = 9 if branch.teacher_logprobs is None else 13, 0
    for carrier in filter(None, (branch.top_logprobs, branch.sampling_mask)):
        per_token, entries = per_token + carrier.counts.itemsize, entries + 2 * carrier.ids.nbytes
    if branch.routed_experts is not None:
        per_token += branch.routed_experts[0].nbytes
    return per_token * length + entries
