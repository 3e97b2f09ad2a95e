"""Reads what inference engines reply into captures: exactly, or not at all. Nothing here touches a network."""

from rollstitch.capture.engines.errors import EngineFailed, Uncapturable
from rollstitch.capture.engines.reader import Engine, ReplyReader, events_of, read_reply

__all__ = ["Engine", "EngineFailed", "ReplyReader", "Uncapturable", "events_of", "read_reply"]
