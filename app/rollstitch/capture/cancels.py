"""The records of a call whose reply the agent did not get to its end."""

from collections.abc import Iterable, Sequence
from typing import Any

from rollstitch.capture.fields import Json, stated

_LONGEST_LABEL = 1000


def cancels_of(call_ids: Iterable[str], captures: Sequence[Json], asked_model: object, **fields: Any) -> list[Json]:
    """A cancel of each call with ``fields``, then the ``captures`` of what the agent got all the same.

    They are to share a push, so that no seal sees only one of them.
    """
    model = captures[0].get("model") if captures else asked_model
    if isinstance(model, str) and len(model) <= _LONGEST_LABEL:  # the engine may have refused that very name
        fields["model"] = model
    cancel = {"kind": "cancel"} | stated(fields)
    cancelled = dict.fromkeys([*call_ids, *(capture["model_call_id"] for capture in captures)])
    return [*(cancel | {"model_call_id": call_id} for call_id in cancelled), *captures]
