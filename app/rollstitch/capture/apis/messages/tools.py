"""Anthropic's tools. A typed one has a schema that Claude was trained on, so any other model must be told it."""

import orjson

from rollstitch.capture.apis.translation.refusals import untranslatable
from rollstitch.capture.apis.translation.tools import Origin, Toolbox, schema
from rollstitch.capture.fields import Json
from rollstitch.errors import shown

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "mcp")


def add_tool(tools: Toolbox, tool: Json) -> None:
    kind = tool.get("type") or "custom"
    if kind == "custom":
        description, parameters = tool.get("description") or "", tool["input_schema"]
    elif tools.leave_out(kind, _HOSTED):
        return
    else:
        description, parameters = _typed(kind, tool)
    if examples := tool.get("input_examples"):
        description += f"\n\nExample inputs: {orjson.dumps(examples).decode()}"
    tools.add(Origin(tool["name"]), tool, description, parameters)


def choose(tools: Toolbox, choice: Json) -> None:
    tools.is_single = bool(choice.get("disable_parallel_tool_use"))
    if choice["type"] == "tool":
        tools.force(choice["name"])
    else:
        tools.choose("required" if choice["type"] == "any" else choice["type"])


def _typed(kind: str, tool: Json) -> tuple[str, Json]:
    family, _, version = kind.rpartition("_")
    if family == "bash":
        optional = {"command": _text("The command to run."), "restart": _of("boolean", "Start a new shell instead.")}
        return "Runs a command in a bash shell, which keeps its state between calls.", schema({}, optional)
    if family == "text_editor":
        return "Views, creates and edits files.", _editor(version)
    if family == "memory":
        return "Keeps notes in files under /memories, which last between conversations.", _memory()
    if family == "computer":
        screen = f"{tool['display_width_px']} by {tool['display_height_px']} pixels"
        return f"Uses the mouse and keyboard of a computer whose screen has {screen}.", _computer(version, tool)
    raise untranslatable(f"a tool of type {shown(kind)}", "give it as a custom tool, with an input_schema")


def _of(kind: str, description: str) -> Json:
    return {"type": kind, "description": description}


def _text(description: str) -> Json:
    return _of("string", description)


def _integers(description: str) -> Json:
    return _of("array", description) | {"items": {"type": "integer"}}


def _one_of(words: str) -> Json:
    return {"type": "string", "enum": words.split()}


def _file_fields() -> Json:
    return {
        "view_range": _integers("For view: the first and last line, counted from 1."),
        "file_text": _text("For create: the whole file."),
        "old_str": _text("For str_replace: text that occurs exactly once in the file."),
        "new_str": _text("For str_replace: what takes its place."),
        "insert_line": _of("integer", "For insert: the line to insert after, or 0."),
        "insert_text": _text("For insert: the text."),
    }


def _editor(version: str) -> Json:
    fields, commands = _file_fields(), "view create str_replace insert"
    if version < "20250728":
        del fields["insert_text"]
        fields["new_str"] = _text("For str_replace and insert: the new text.")
    if version < "20250429":
        commands += " undo_edit"
    return schema({"command": _one_of(commands), "path": _text("Of a file or a directory.")}, fields)


def _memory() -> Json:
    paths = {
        "path": _text("Of a file or a directory, for all but rename."),
        "old_path": _text("For rename."),
        "new_path": _text("For rename."),
    }
    return schema({"command": _one_of("view create str_replace insert delete rename")}, paths | _file_fields())


def _computer(version: str, tool: Json) -> Json:
    actions = "screenshot key type cursor_position mouse_move left_click left_click_drag right_click middle_click"
    actions += " double_click"
    fields = {"coordinate": _integers("x and y."), "text": _text("What to type, or keys such as ctrl+s.")}
    if version >= "20250124":
        actions += " triple_click left_mouse_down left_mouse_up scroll hold_key wait"
        fields |= {
            "start_coordinate": _integers("For left_click_drag: x and y of its start."),
            "scroll_direction": _one_of("up down left right"),
            "scroll_amount": _of("integer", "For scroll: clicks of the wheel."),
            "duration": _of("number", "For hold_key and wait: seconds."),
        }
    if tool.get("enable_zoom"):
        actions += " zoom"
        fields["region"] = _integers("For zoom: left, top, right and bottom.")
    return schema({"action": _one_of(actions)}, fields)
