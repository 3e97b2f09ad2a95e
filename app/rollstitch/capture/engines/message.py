"""The words of one choice, whole or in deltas: text, reasoning and tool calls."""

from dataclasses import dataclass, field

from rollstitch.assembly.items import Item, response_items
from rollstitch.capture.fields import Json


@dataclass(slots=True)
class _ToolCall:
    id: str | None = None
    name: str | None = None
    arguments: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Message:
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    refusal: list[str] = field(default_factory=list)
    tool_calls: list[_ToolCall] = field(default_factory=list)
    _latest: dict[int | None, _ToolCall] = field(default_factory=dict)  # by the index that deltas give

    def add(self, part: Json) -> None:
        """Takes a chat ``message`` or ``delta``."""
        if text := part.get("content"):
            self.text.append(text)
        if text := part.get("reasoning") or part.get("reasoning_content"):
            self.reasoning.append(text)
        if text := part.get("refusal"):
            self.refusal.append(text)
        for given in part.get("tool_calls") or ():
            index, function = given.get("index"), given.get("function") or {}
            call = None if index is None else self._latest.get(index)
            # A new id is a new call, because SGLang's index can name the tool rather than the call.
            if call is None or (call.id and given.get("id") not in (None, "", call.id)):
                call = self._latest[index] = _ToolCall()
                self.tool_calls.append(call)
            call.id, call.name = call.id or given.get("id"), call.name or function.get("name")
            call.arguments.append(function.get("arguments") or "")

    def items(self, call_id: str, status: str) -> list[Item]:
        message = {
            "content": "".join(self.text),
            "reasoning": "".join(self.reasoning),
            "refusal": "".join(self.refusal),
            "tool_calls": [
                {"id": call.id, "name": call.name, "arguments": "".join(call.arguments)} for call in self.tool_calls
            ],
        }
        return response_items(call_id, [message], None, status)[0]
