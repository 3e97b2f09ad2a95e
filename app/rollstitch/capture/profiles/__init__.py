"""What an engine does to a call that neither the request nor the reply says: found out once, and then remembered."""

from rollstitch.capture.profiles.probes import Prober
from rollstitch.capture.profiles.profile import Kind, Profile
from rollstitch.capture.profiles.upstream import Upstream

__all__ = ["Kind", "Prober", "Profile", "Upstream"]
