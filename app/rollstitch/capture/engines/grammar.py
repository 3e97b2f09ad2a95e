"""Whether vLLM or SGLang sampled under a grammar. No reply says so: it is told from the request, and by the server."""

from dataclasses import dataclass
from typing import Self

from rollstitch.capture.fields import Json

GRAMMAR_FIELDS = ("structured_outputs", "json_schema", "regex", "ebnf", "structural_tag")


@dataclass(frozen=True, slots=True)
class ToolUse:
    """All of a request's tools that decides whether a server puts a grammar on them."""

    choice: str | None = None  # none, auto, required or named; None without tools
    is_strict: bool = False
    is_single: bool = False

    @classmethod
    def of(cls, request: Json) -> Self:
        tools, choice = request.get("tools"), request.get("tool_choice") or "auto"
        if not tools or not isinstance(tools, list):
            return cls()
        functions = [tool.get("function") for tool in tools if isinstance(tool, dict)]
        return cls(
            choice if choice in ("none", "auto", "required") else "named",
            any(isinstance(function, dict) and function.get("strict") for function in functions),
            request.get("parallel_tool_calls") is False,
        )

    @property
    def is_offered(self) -> bool:
        return self.choice not in (None, "none")

    @property
    def is_binding(self) -> bool:
        """Such tools get a grammar on any engine. A server's flag or its tool parser can put one on others."""
        return self.is_offered and (self.choice != "auto" or self.is_strict)


def states_grammar(request: Json, parameters: Json) -> bool:
    has_format = (request.get("response_format") or {}).get("type") not in (None, "text")
    return has_format or any(map(parameters.get, GRAMMAR_FIELDS))
