"""OpenAI's tools. A namespace becomes a prefix of its tools' names, and a free-form tool a function of a string."""

from typing import Any

import orjson

from rollstitch.capture.apis.translation.refusals import string, untranslatable
from rollstitch.capture.apis.translation.tools import Origin, Toolbox, function_name, schema
from rollstitch.capture.fields import Json
from rollstitch.errors import shown

_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp"),
    *("tool_search", "programmatic_tool_calling"),
)
_INPUT = "input"


def add_tool(tools: Toolbox, tool: Json, namespace: str | None = None, preface: str | None = None) -> list[str]:
    """Returns the names of the functions that it became."""
    kind = tool["type"]
    description = "\n\n".join(filter(None, (preface, tool.get("description"))))
    if kind == "function":
        return [tools.add(Origin(tool["name"], namespace), tool, description, tool.get("parameters"))]
    if kind == "custom":
        return [tools.add(Origin(tool["name"], namespace, kind), tool, description, _free_form(tool.get("format")))]
    if kind == "tool_search" and tool.get("execution") == "client":
        return [tools.add(Origin(kind, None, kind), tool, description, tool.get("parameters"))]
    if kind == "namespace" and namespace is None:
        names: list[str] = []
        for member in tool["tools"]:
            names += add_tool(tools, member, string(tool["name"]), None if names else description)
        return names
    if tools.leave_out(kind, _HOSTED):
        return []
    raise untranslatable(f"a tool of type {shown(kind)}", "give it as a function or a custom tool")


def choose(tools: Toolbox, choice: Any) -> None:
    if isinstance(choice, str):
        tools.choose(choice)
    elif choice["type"] == "allowed_tools":
        tools.keep_only({name for tool in choice["tools"] for name in _allowed(tools, tool)})
        tools.choose(choice["mode"])
    else:
        tools.force(name_in(choice) if choice["type"] in ("function", "custom") else choice["type"])


def _allowed(tools: Toolbox, entry: Json) -> list[str]:
    kind = entry["type"]
    if kind == "namespace":
        names = [name for name, origin in tools.origins.items() if origin.namespace == entry["name"]]
    else:
        names = [name] if (name := name_in(entry) if "name" in entry else kind) in tools.origins else []
    if not names and not tools.leave_out(kind, _HOSTED):
        raise ValueError(f"it allows {shown(entry.get('name', kind))}, which is not in tools or lacks its namespace")
    return names


def name_in(holder: Json) -> str:
    return function_name(holder["name"], holder.get("namespace"))


def arguments_of(free_form_input: str) -> str:
    return orjson.dumps({_INPUT: string(free_form_input)}).decode()


def input_in(arguments: str) -> str:
    """Where the model wrote no such object, the tool gets what it did write."""
    try:
        return string(orjson.loads(arguments)[_INPUT])
    except (ValueError, TypeError, KeyError):
        return arguments


def _free_form(form: Json | None) -> Json:
    description = "The tool's whole input, as plain text."
    if form and form["type"] == "grammar":
        description += f" It must match this {form['syntax']} grammar:\n{form['definition']}"
    return schema({_INPUT: {"type": "string", "description": description}})
