"""The side features' methods. Each feature has them in ``client.Calls``, which is loaded when one is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rollstitch.features import FEATURES


def feature_call(name: str) -> Any:
    """The function behind a feature's method."""
    if not name.startswith("_"):
        for feature in [feature for feature in FEATURES if feature in name] or FEATURES:
            if call := getattr(import_module(f"rollstitch.{feature}.client").Calls, name, None):
                return call
    raise AttributeError(f"the client has no attribute {name!r}")


if TYPE_CHECKING:
    from rollstitch.chat import client as chat
    from rollstitch.evidence import client as evidence

    class FeatureCalls(chat.Calls, evidence.Calls):
        pass

else:

    class FeatureCalls:
        def __getattr__(self, name):
            return feature_call(name).__get__(self)
