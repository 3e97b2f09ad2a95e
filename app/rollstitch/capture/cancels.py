"""The records of a call whose reply the agent did not get to its end."""

from collections.abc import Iterable, Sequence
from typing import Any

from rollstitch.capture.fields import Json, stated

_LONGEST_LABEL = 1000


def cancels_of(call_ids: Iterable[str], captures: Sequence[Json], asked_model: object, **fields: Any) -> list[Json]:
    """A cancel of each call with ``fields``, then the ``captures`` of what the agent got all the same.

    The cancel of a reply that was cut off says so, which keeps the call unfinished until its tokens are stored too.
    """
    model = captures[0].get("model") if captures else asked_model
    if isinstance(model, str) and len(model) <= _LONGEST_LABEL:  # the engine may have refused that very name
        fields["model"] = model
    cancel = {"kind": "cancel"} | stated(fields)
    cancels = {call_id: cancel | {"model_call_id": call_id} for call_id in call_ids}
    for capture in captures:
        cut_off = {"finish_reason": "abort"} if capture.get("finish_reason") == "abort" else {}
        cancels[capture["model_call_id"]] = cut_off | cancel | {"model_call_id": capture["model_call_id"]}
    return [*cancels.values(), *captures]
