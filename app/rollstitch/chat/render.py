"""What the model sees before a turn: the system prompt, a ledger of notes, a window of messages and an opener.

`views` alone decides what is in view, for text and for token ids, in training and at inference.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

from rollstitch.chat.conversation import LEDGER_LABEL, Conversation, checked_system
from rollstitch.chat.requests import Example, Rendering

START, END = "<|im_start|>", "<|im_end|>"
OPENER = "assistant\n"
FACT_SEPARATOR = "; "
_LINE_BREAK = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
_CONTROL_SPELLING = re.compile(r"<(?=\|[^\s<>|]+\|>)")

Window = tuple[int, int, str]  # the window's first turn; the turn after its last; what the ledger gains since the last


def views(conversation: Conversation, turns: Iterable[int], keep_messages: int) -> list[Window]:
    """``turns`` ascend. Each note is read once, when its turn leaves the window."""
    found = []
    known: set[str] = {""}
    start = 0
    for turn in turns:
        gained = []
        while start < turn - keep_messages:
            for note in conversation.notes[start]:
                # On one line, so that a note can start no line of its own.
                line = note if note.isprintable() else " ".join(filter(None, map(str.strip, _LINE_BREAK.split(note))))
                for fact in map(str.strip, line.split(FACT_SEPARATOR)):
                    if fact not in known:
                        known.add(fact)
                        gained.append(fact)
            start += 1
        found.append((start, turn, FACT_SEPARATOR.join(gained)))
    return found


def ledger_head(system: str | None) -> str:
    """The system message, up to the space before the first fact."""
    return f"system\n{system}\n{LEDGER_LABEL}" if system else f"system\n{LEDGER_LABEL}"


def system_of(conversation: Conversation, rendering: Rendering) -> str | None:
    return rendering.default_system if conversation.system is None else conversation.system


class Renderer:
    def __init__(self, rendering: Rendering) -> None:
        self._rendering = rendering
        checked_system("default_system", rendering.default_system or "")

    def prefix(self, conversation: Conversation) -> str:
        """The prompt for the turn that follows the conversation."""
        return next(self._prefixes(conversation, [len(conversation.roles)]))

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        taught, reference = conversation.taught, conversation.reference
        for turn, problem in zip(taught, self._prefixes(conversation, taught), strict=True):
            steps = [self._text(note) for note in conversation.notes[turn]]
            answer = self._text(conversation.contents[turn]) + END
            yield Example(problem, steps, answer, reference if turn == taught[-1] else None)

    def problem_characters(self, conversation: Conversation) -> int:
        """About how long its examples' problems are together, without making them."""
        ends = [0, *accumulate(len(content) + len(START + OPENER + END) + 1 for content in conversation.contents)]
        system, total = len(system_of(conversation, self._rendering) or ""), 0
        for start, turn, gained in views(conversation, conversation.taught, self._rendering.keep_messages):
            system += len(gained) + len(FACT_SEPARATOR) if gained else 0
            total += system + ends[turn] - ends[start]
        return total

    def _prefixes(self, conversation: Conversation, turns: list[int]) -> Iterator[str]:
        system = system_of(conversation, self._rendering)
        pairs = zip(conversation.roles, conversation.contents, strict=True)
        messages = [self._message(f"{role}\n{content}") for role, content in pairs]
        first, ledger = "" if system is None else self._message(f"system\n{system}"), []
        for start, turn, gained in views(conversation, turns, self._rendering.keep_messages):
            if gained:
                ledger.append(gained)
                first = self._message(f"{ledger_head(system)} {FACT_SEPARATOR.join(ledger)}")
            yield "".join((first, *messages[start:turn], START, OPENER))

    def _message(self, body: str) -> str:
        return f"{START}{self._text(body)}{END}\n"

    def _text(self, text: str) -> str:
        """A string cannot mark which of its control tokens are real, so those that are not are respelt."""
        return (
            _CONTROL_SPELLING.sub(r"<\\", text) if "<|" in text and self._rendering.control_text == "escape" else text
        )
