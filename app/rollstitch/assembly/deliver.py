"""Builds and checks a verdict's tree. Whatever goes wrong here masks this rollout, and no other."""

import logging
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from rollstitch.assembly.check import TreeCheck
from rollstitch.assembly.experts import RouteStitcher
from rollstitch.assembly.marks import Forks
from rollstitch.assembly.project import project
from rollstitch.assembly.reasons import reason
from rollstitch.assembly.verdict import Verdict
from rollstitch.errors import RollstitchError
from rollstitch.ledger.log import Call, Payload
from rollstitch.ledger.rows import Corrupt
from rollstitch.records.media import shared_spans
from rollstitch.records.sample import Branch
from rollstitch.records.trajectory import MaskReason, Trajectory

ReadPayloads = Callable[[list[Call]], list[bytes]]
logger = logging.getLogger(__name__)


class Identity(Struct, frozen=True):
    rollout_id: str
    attempt: int
    snapshot_id: str | None
    version: int
    facts: dict[str, Any]


class Masked(Exception):
    """A reason that shows only once the payloads are read."""

    def __init__(self, why: MaskReason) -> None:
        self.reason = why


class _Payloads(dict[Call, Payload]):
    """Those of the training calls at once; any other when it is first needed."""

    def __init__(self, calls: list[Call], read: ReadPayloads) -> None:
        unread = [call for call in calls if call.payload is None]
        stored = iter(read(unread) if unread else ())
        for call in calls:
            self[call] = Payload.read(call.payload or next(stored))
        self._read = read

    def __missing__(self, call: Call) -> Payload:
        self[call] = Payload.read(call.payload or self._read([call])[0])
        return self[call]


def tree_of(verdict: Verdict, identity: Identity, read: ReadPayloads) -> list[Branch]:
    """Raises `Masked`."""
    try:
        return _checked_tree(verdict, identity, read) if verdict.plans else []
    except (Masked, RollstitchError):
        raise
    except Corrupt:
        raise Masked(reason("store_corrupt")) from None
    except Exception:
        logger.exception("unsafe projection", extra={"rollout_id": identity.rollout_id})
        raise Masked(reason("unsafe_projection")) from None


def _checked_tree(verdict: Verdict, identity: Identity, read: ReadPayloads) -> list[Branch]:
    payloads = _Payloads(verdict.training, read)
    has_routes = any(payload.routed_experts for payload in payloads.values())
    stitcher = RouteStitcher(verdict, payloads) if has_routes else None
    tree: list[Branch] = []
    forks, check, media = Forks(), TreeCheck(verdict, payloads), []
    for plan in verdict.plans:
        (parent, start), routes = forks.find(plan), None
        forks.add(len(tree), plan)
        if stitcher and (stitched := stitcher.stitch(tree, plan)):
            (parent, start), routes = stitched
        elif "routed_experts" in verdict.view.require:
            detail = "routed_experts has a gap on the way to this call; send the rows that no earlier call covered"
            raise Masked(reason("missing_required", [plan[-1].id], detail))
        branch = project(plan, start, verdict, payloads, identity.rollout_id, identity.facts.get("reward"))
        branch.routed_experts = routes
        media.append(branch.media)
        if parent is not None and start:
            branch.parent, branch.shared_media = parent, shared_spans(media[parent], branch.media)
            branch.media = branch.media[branch.shared_media :]
        check.add(branch)
        tree.append(branch)
    return tree


def _untrained_rewards(verdict: Verdict) -> dict[str, float]:
    trained = {call.id for call in verdict.training}
    return {call_id: value for call_id, value in sorted(verdict.annotations.rewards.items()) if call_id not in trained}


def trajectory_of(verdict: Verdict, identity: Identity) -> Trajectory:
    """Without its tokens."""
    facts = identity.facts
    return Trajectory(
        rollout_id=identity.rollout_id,
        attempt=identity.attempt,
        snapshot_id=identity.snapshot_id,
        version=identity.version,
        group_id=facts.get("group_id"),
        task_id=facts.get("task_id"),
        metadata=facts.get("metadata"),
        reward=facts.get("reward"),
        advantage=None,
        mode=verdict.view.mode,
        require=sorted(set(verdict.view.require)),
        train_models=list(verdict.view.train_models),
        mask_sample=bool(verdict.reasons),
        mask_reasons=verdict.reasons,
        metrics=verdict.metrics,
        calls=verdict.calls,
        breaks=verdict.breaks,
        rewards=facts.get("rewards"),
        untrained_rewards=_untrained_rewards(verdict) if verdict.annotations.rewards else {},
        ending=verdict.ending,
        min_weight_version=verdict.versions[0],
        max_weight_version=verdict.versions[1],
    )
