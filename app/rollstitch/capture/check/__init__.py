"""Tells before a run what an engine gives, and what mends each gap. It asks as the proxy would, and stores nothing."""

from rollstitch.capture.check.findings import Finding
from rollstitch.capture.check.visit import CheckSettings, check_engine

__all__ = ["CheckSettings", "Finding", "check_engine"]
