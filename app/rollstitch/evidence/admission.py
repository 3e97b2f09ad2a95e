"""Only a completed, sound selection becomes evidence. A refusal names the rollouts, or gives the figure."""

from rollstitch.errors import Conflict, NotFound
from rollstitch.evidence.requests import Extraction

_MOST_NAMED = 20


def require_complete(request: Extraction, corrupt: list[str], unsealed: list[str], repeated: list[str]) -> None:
    if corrupt:
        detail = f"the stored records of {_named(corrupt)} fail their checksum; restore the store, or delete them"
        raise Conflict("store_corrupt", detail)
    if repeated:
        detail = f"{_named(repeated)} came twice, as when an id is reopened while it is read; extract again"
        raise Conflict("selection_changed", detail)
    if unsealed and not request.leave_out_unsealed:
        detail = f"not sealed yet: {_named(unsealed)}; seal them, or ask to leave them out with leave_out_unsealed"
        raise Conflict("rollouts_unsealed", detail)


def require_promotable(request: Extraction, run: str, rollouts: int, masked: int) -> None:
    if not rollouts:
        raise NotFound("empty_selection", f"run {run} has no sealed rollout in this selection; check run and filters")
    faults = []
    if rollouts < (request.min_rollouts or 0):
        faults.append(f"the number of rollouts is {rollouts}, under min_rollouts {request.min_rollouts}")
    if request.max_masked_share is not None and masked / rollouts > request.max_masked_share:
        figure = f"{masked / rollouts:.6g} ({masked} of {rollouts})"
        faults.append(f"the masked share is {figure}, over max_masked_share {request.max_masked_share}")
    if faults:
        raise Conflict("promotion_refused", f"{', and '.join(faults)}; collect more rollouts, or relax the check")


def _named(rollout_ids: list[str]) -> str:
    more = len(rollout_ids) - _MOST_NAMED
    return ", ".join(sorted(rollout_ids)[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
