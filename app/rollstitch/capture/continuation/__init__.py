"""Gives a chat that continues an earlier call that call's exact tokens, in place of a new tokenization of its text."""

from rollstitch.capture.continuation.continuer import Continuer
from rollstitch.capture.continuation.plan import Plan
from rollstitch.capture.continuation.survey import Finding, survey

__all__ = ["Continuer", "Finding", "Plan", "survey"]
