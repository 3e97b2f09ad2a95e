"""The tools of one request. An engine knows only functions, each with a name of its own."""

from dataclasses import dataclass
from typing import Literal

from rollstitch.capture.apis.translation.refusals import string
from rollstitch.capture.deferred import FLAGS, definition_of
from rollstitch.capture.fields import Json, omitting
from rollstitch.errors import Invalid, shown


@dataclass(frozen=True, slots=True)
class Origin:
    """What a function is to the agent."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "tool_search"] = "function"


def function_name(name: str, namespace: str | None) -> str:
    if not namespace or namespace == "functions":  # the default one, whose tools a prompt calls by their bare names
        return string(name)
    return f"{namespace.removesuffix('__')}__{string(name)}"


def schema(required: Json, optional: Json | None = None) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


class Toolbox:
    def __init__(self) -> None:
        self.left_out: set[str] = set()  # the kinds of hosted tools
        self.is_single = False  # the agent takes one call at a time
        self._choice: str | Json = "auto"
        self._functions: dict[str, Json] = {}
        self.origins: dict[str, Origin] = {}

    def add(self, origin: Origin, tool: Json, description: str | None, parameters: Json | None) -> str:
        """Returns the function's name. ``tool`` is the agent's, whose flags are the same in both APIs."""
        name = function_name(origin.name, origin.namespace)
        if self.origins.setdefault(name, origin) != origin:
            raise Invalid("invalid_request", f"two tools have the name {shown(name)} in a chat; rename one")
        # Some templates fail on a function that lacks either.
        function = {"name": name, "description": description or "", "parameters": parameters or schema({})}
        self._functions[name] = function | {flag: True for flag in FLAGS if tool.get(flag)}
        return name

    def definition(self, name: str) -> str:
        """For the result of the search that found a deferred tool."""
        return definition_of(self._functions.get(name, {"name": name}))

    def leave_out(self, kind: str, hosted: tuple[str, ...]) -> bool:
        """Whether a tool of this type is one of the hosted kinds, in any of its versions."""
        family = next((family for family in hosted if kind.startswith(family)), None)
        if family is not None:
            self.left_out.add(family)
        return family is not None

    def origin_of(self, name: str) -> Origin:
        """A model may call a function that it was not offered."""
        return self.origins.get(name) or Origin(name)

    def keep_only(self, names: set[str]) -> None:
        self._functions = {name: function for name, function in self._functions.items() if name in names}

    def choose(self, mode: str) -> None:
        if mode not in ("auto", "none", "required"):
            raise ValueError(f"{shown(mode)} is no way to choose")
        if mode == "required" and not self._functions:
            raise Invalid("untranslatable_request", "a call is required, and no tool is left that an engine can call")
        self._choice = mode

    def force(self, name: str) -> None:
        if name not in self._functions:
            raise Invalid("untranslatable_request", f"{shown(name)} is hosted or not in tools; name one of the agent's")
        self._choice = {"type": "function", "function": {"name": name}}

    def fields(self) -> Json:
        """Of the chat request. vLLM refuses a choice among no tools."""
        if not self._functions:
            return {}
        functions = list(self._functions.values())
        if "tool_search" in self.left_out:  # nothing would find a deferred tool
            functions = [omitting(function, "defer_loading") for function in functions]
        fields = {"tools": [{"type": "function", "function": each} for each in functions], "tool_choice": self._choice}
        return fields | {"parallel_tool_calls": False} if self.is_single else fields
