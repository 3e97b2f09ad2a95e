"""Examples as token ids. Each text is tokenized once, however many windows hold it, and prefixes are joined from those.

Texts are cut only where the tokenizer itself would cut the whole prefix: at control tokens, and between facts.
Ids are held as the bytes of an array, which Python joins and slices faster than anything else.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from rollstitch.chat.conversation import Conversation, checked_system
from rollstitch.chat.render import END, FACT_SEPARATOR, OPENER, START, Window, ledger_head, system_of, views
from rollstitch.chat.requests import Rendering
from rollstitch.errors import Invalid
from rollstitch.text.tokenizer import TextEncoder

Ids = bytes
Encoded = tuple[Ids, list[Ids], Ids]  # prefix, steps, answer
PREFIX_TOO_LONG = "prefix_too_long"
UNSPELLABLE = "unspellable"  # the tokenizer has only a control token, such as <unk>, for some of the text


@dataclass(frozen=True, slots=True)
class TextPlan:
    """``texts`` are to be encoded, and are then taken back in the same order."""

    conversations: Sequence[Conversation]
    views: list[list[Window]]
    texts: list[str]


class ExampleEncoder:
    def __init__(self, encoder: TextEncoder, rendering: Rendering, longest_prefix: int) -> None:
        checked_system("default_system", rendering.default_system or "")
        self._encoder, self._rendering = encoder, rendering
        self._longest_prefix = longest_prefix * encoder.dtype.itemsize
        self._longest_ledger = longest_prefix * encoder.longest_token  # characters
        # Where a token can span two facts, each state of a ledger has to be tokenized whole.
        self._joins_facts = encoder.cuts_before_space_after(";") and encoder.cuts_before_space_after(":")
        newline, opener = encoder.encode(["\n", OPENER])
        if newline is None or opener is None:
            raise Invalid("tokenizer_needed", "the tokenizer cannot spell ChatML's role lines; use a chat model's")
        self._start, self._end = encoder.control(START), encoder.control(END)
        self._close, self._opener = self._end + newline, opener

    def prefix(self, conversation: Conversation) -> list[int]:
        """The prompt for the turn that follows the conversation, as a pack would hold it."""
        turn = len(conversation.roles)
        # What has left the window is not tokenized, so the work is bounded by the prefix.
        ((start, _, _),) = views(conversation, [turn], self._rendering.keep_messages)
        continued = conversation._replace(
            roles=[*conversation.roles, "assistant"],
            contents=[*[""] * start, *conversation.contents[start:], ""],
            notes=[*conversation.notes, []],
            taught=[turn],
        )
        plan = self.plan([continued])
        (example,) = next(self.examples(plan, self._encoder.encode(plan.texts)))
        if isinstance(example, str):
            raise Invalid("invalid_conversation", f"it has no token ids ({example}); ask for the text alone")
        ids: list[int] = np.frombuffer(example[0], self._encoder.dtype).tolist()
        return ids

    def plan(self, conversations: Sequence[Conversation]) -> TextPlan:
        plan = TextPlan(conversations, [], [])
        texts = plan.texts
        for conversation in conversations:
            seen = views(conversation, conversation.taught, self._rendering.keep_messages)
            plan.views.append(seen)
            system = system_of(conversation, self._rendering)
            texts += map("\n".join, zip(conversation.roles, conversation.contents, strict=True))
            if system is not None:
                texts.append(f"system\n{system}")
            ledger = ""  # the text that the next facts follow
            for _, turn, gained in seen:
                if gained and self._joins_facts:
                    # The last fact may merge with the semicolon behind it, so both endings are needed.
                    texts += (f" {ledger};" if ledger else ledger_head(system), f" {gained}")
                    ledger = gained
                elif gained:
                    if len(ledger) <= self._longest_ledger:
                        ledger = f"{ledger}{FACT_SEPARATOR}{gained}" if ledger else f"{ledger_head(system)} {gained}"
                        texts.append(ledger)
                    else:
                        texts.append("")
                texts += conversation.notes[turn]
        return plan

    def examples(self, plan: TextPlan, encoded: list[Ids | None]) -> Iterator[Iterator[Encoded | str]]:
        """For each conversation, its examples, to be read in order. One that cannot be made is its cause."""
        pieces = iter(encoded)
        for conversation, seen in zip(plan.conversations, plan.views, strict=True):
            yield self._examples(conversation, seen, pieces)

    def _examples(
        self, conversation: Conversation, seen: list[Window], pieces: Iterator[Ids | None]
    ) -> Iterator[Encoded | str]:
        start, opener, joint = self._start, self._opener, self._close + self._start
        messages = list(islice(pieces, len(conversation.roles)))
        first: list[Ids | None] = [] if system_of(conversation, self._rendering) is None else [next(pieces)]
        settled: Ids | None = b""  # the system message, but for its latest facts
        is_too_long = False
        for begin, turn, gained in seen:
            if gained:
                earlier, latest = next(pieces) if self._joins_facts else b"", next(pieces)
                if not is_too_long:
                    settled = None if settled is None or earlier is None else settled + earlier
                    first = [None if settled is None or latest is None else settled + latest]
                    is_too_long = latest == b"" or len(settled or b"") > self._longest_prefix
            steps = list(islice(pieces, len(conversation.notes[turn])))
            # A message takes more than a byte, so a very wide window is refused without being joined.
            if is_too_long or turn - begin > self._longest_prefix:
                yield PREFIX_TOO_LONG
                continue
            said = messages[turn]
            if said is not None and said.startswith(opener):
                answer: Ids | None = said[len(opener) :]
            else:  # its start merged with the opener's newline, which at inference is already in the prompt
                (answer,) = self._encoder.encode([conversation.contents[turn]])
            parts = [*first, *messages[begin:turn], opener]
            if answer is None or None in parts or None in steps:
                yield UNSPELLABLE
                continue
            prefix = start + joint.join(parts)  # type: ignore[arg-type]
            yield PREFIX_TOO_LONG if len(prefix) > self._longest_prefix else (prefix, steps, answer + self._end)  # type: ignore[misc]
