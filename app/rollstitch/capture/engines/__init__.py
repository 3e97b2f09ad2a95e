"""What each engine speaks. Its replies are read into captures exactly, or not at all, and without a network."""

from rollstitch.capture.engines.errors import EngineFailed, Uncapturable
from rollstitch.capture.engines.reader import EngineName, ReplyReader, events_of, read_reply

__all__ = ["EngineFailed", "EngineName", "ReplyReader", "Uncapturable", "events_of", "read_reply"]
