"""Builds chat messages that every template takes, and that stay the same as the history grows.

There is one system message, at the start. Between two replies come the tool results, then one user message with all
the rest. How an agent cut its text into blocks and turns leaves no trace but a blank line.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby

from rollstitch.capture.apis.translation.refusals import string
from rollstitch.capture.apis.translation.spelling import engine_call_id
from rollstitch.capture.fields import Json
from rollstitch.errors import Invalid

Part = str | Json  # text, or a chat's image part
_BREAK = "\n\n"


def image(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": string(url)}}


@dataclass(slots=True)
class Turn:
    """An assistant's. Its pieces are joined as they were generated, with nothing between them."""

    reasoning: str = ""
    text: str = ""
    calls: list[Json] = field(default_factory=list)

    def add_call(self, agent_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self.calls.append({"id": engine_call_id(agent_id), "type": "function", "function": function})

    def message(self) -> Json:
        message: Json = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning"] = self.reasoning  # vLLM's name, which SGLang reads too
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Conversation:
    def __init__(self) -> None:
        self.turn: Turn | None = None  # the assistant's, while nothing has followed it
        self._system: list[str] = []
        self._messages: list[Json] = []
        self._said: list[Part] | None = None  # by the user, since the last reply

    def system(self, parts: Iterable[Part]) -> None:
        """A later one is the user's: many templates refuse it, and in the first it would change the whole prompt."""
        texts = [string(part) for part in parts if part]
        if self.turn is None and self._said is None and not self._messages:
            self._system += texts
        elif texts:
            self.user([f"<system>\n{_BREAK.join(texts)}\n</system>"])

    def user(self, parts: list[Part]) -> None:
        self.end_turn()
        if self._said is None:
            self._said = []
        self._said += parts

    def tool_result(self, agent_id: str, content: str | list[Part]) -> None:
        """Its images are the user's too, as few templates show a tool's."""
        self.end_turn()
        if not isinstance(content, str):
            if images := [part for part in content if not isinstance(part, str)]:
                self.user([*images])
            content = _BREAK.join([part for part in content if isinstance(part, str) and part])
        self._messages.append({"role": "tool", "tool_call_id": engine_call_id(agent_id), "content": content})

    def assistant(self) -> Turn:
        if self.turn is None:
            self._end_user_message()
            self.turn = Turn()
        return self.turn

    def end_turn(self) -> None:
        if self.turn is not None:
            self._messages.append(self.turn.message())
            self.turn = None

    def fields(self, may_resume: bool) -> Json:
        """Of the chat request. ``may_resume`` says that the model goes on from a last turn of its own."""
        turn, resuming = self.turn, {}
        if turn is not None and not turn.calls:
            if not turn.text:  # a reply that broke off before it said anything
                self.turn = None
            elif may_resume:
                resuming = {"continue_final_message": True, "add_generation_prompt": False}
        self.end_turn()
        self._end_user_message()
        system = [{"role": "system", "content": _BREAK.join(self._system)}] if self._system else []
        if not (system or self._messages):
            raise Invalid("invalid_request", "the request has no messages; send at least one")
        return {"messages": system + self._messages} | resuming

    def _end_user_message(self) -> None:
        if self._said is not None:
            self._messages.append({"role": "user", "content": _content([part for part in self._said if part])})
            self._said = None


def _content(parts: list[Part]) -> str | list[Json]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return _BREAK.join(texts)
    content: list[Json] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            content.append({"type": "text", "text": _BREAK.join(map(string, run))})
        else:
            content += [part for part in run if isinstance(part, dict)]
    return content
