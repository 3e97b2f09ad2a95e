"""A Responses request as a chat request."""

from functools import partial
from typing import Any

import orjson

from rollstitch.capture.apis.responses.ids import response_id_in
from rollstitch.capture.apis.responses.tools import add_tool, arguments_of, choose, name_in
from rollstitch.capture.apis.translation.conversation import Conversation, Part, Turn, image
from rollstitch.capture.apis.translation.options import Options
from rollstitch.capture.apis.translation.refusals import read_each, read_field, string, untranslatable
from rollstitch.capture.apis.translation.spelling import object_arguments, unsealed
from rollstitch.capture.apis.translation.tools import Toolbox
from rollstitch.capture.fields import Json
from rollstitch.errors import shown

_TRANSLATED = (
    "instructions input previous_response_id store include tools tool_choice parallel_tool_calls max_output_tokens "
    "reasoning text"
)
_IGNORED = (
    "metadata client_metadata user safety_identifier service_tier prompt_cache_key prompt_cache_options "
    "prompt_cache_retention stream_options top_logprobs max_tool_calls truncation context_management moderation "
    "access_programs storage_routing background_options image"
)
_OWN = (*_TRANSLATED.split(), *_IGNORED.split())
_REFUSED = ("conversation", "prompt", "background")  # each needs something that OpenAI keeps


def chat_of(asked: Json, earlier: list[Json], items: list[Json], reader: "ItemReader") -> Json:
    """``earlier`` holds the items that ``previous_response_id`` stands for."""
    options, tools = Options(asked, _OWN, _REFUSED), reader.tools
    read_field("reasoning", asked.get("reasoning"), lambda given: options.effort(given.get("effort")))
    read_field("text", asked.get("text"), lambda given: options.format(given.get("format")))
    if (limit := asked.get("max_output_tokens")) is not None:
        options.fields["max_tokens"] = limit

    read_each("tools", asked.get("tools") or [], partial(add_tool, tools))
    read_field("instructions", asked.get("instructions"), lambda text: reader.conversation.system([text]))
    read_each("previous_response_id", earlier, reader.add)
    read_each("input", items, reader.add)
    read_field("tool_choice", asked.get("tool_choice"), partial(choose, tools))
    tools.is_single = asked.get("parallel_tool_calls") is False
    return options.fields | tools.fields() | reader.conversation.fields(may_resume=reader.is_cut)


class ItemReader:
    """Gathers the separate items of each reply into one turn."""

    def __init__(self, tools: Toolbox) -> None:
        self.conversation = Conversation()
        self.is_cut = False  # the latest reply's text is unfinished, so the next goes on from it
        self.last_said: list[Part] = []  # in the latest user message, which the chat joins to those before it
        self.tools = tools
        self._response_id: str | None = None  # of the latest reply, if its items tell

    def add(self, item: Json) -> None:
        kind = item.get("type") or "message"
        if kind == "message":
            self._add_message(item)
        elif kind == "function_call":
            self._turn_of(item).add_call(item["call_id"], name_in(item), object_arguments(item["arguments"]))
        elif kind == "custom_tool_call":
            self._turn_of(item).add_call(item["call_id"], name_in(item), arguments_of(item["input"]))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            output = item["output"]
            self.conversation.tool_result(item["call_id"], output if isinstance(output, str) else _parts(output))
        elif kind == "reasoning":
            self._turn_of(item).reasoning += _reasoning(item)
        elif kind == "tool_search_call" and item.get("execution") == "client":
            self._turn_of(item).add_call(item["call_id"], "tool_search", orjson.dumps(item["arguments"]).decode())
        elif kind == "tool_search_output" and item.get("execution") == "client":
            self.conversation.tool_result(item["call_id"], [*map(self.tools.definition, self._add_tools(item))])
        elif kind == "additional_tools":
            self._add_tools(item)
        elif kind == "agent_message":  # Codex's, from one of its agents to another
            self._add_said(item["content"])
        else:
            raise untranslatable(f"an item of type {shown(kind)}")

    def _add_tools(self, item: Json) -> list[str]:
        return [name for tool in item["tools"] for name in add_tool(self.tools, tool)]

    def _add_said(self, content: Any) -> None:
        self.last_said = _parts(content)
        self.conversation.user(self.last_said)

    def _add_message(self, item: Json) -> None:
        role, content = item["role"], item["content"]
        if role == "user":
            self._add_said(content)
        elif role == "assistant":
            turn = self._turn_of(item)
            for part in [{"text": content}] if isinstance(content, str) else content:
                turn.text += part["text"] if "text" in part else string(_part(part))
            self.is_cut = item.get("status") in ("incomplete", "in_progress")
        elif role in ("system", "developer"):
            self.conversation.system(_parts(content))
        else:
            raise ValueError(f"its role is {shown(role)}")

    def _turn_of(self, item: Json) -> Turn:
        conversation, turn, latest = self.conversation, self.conversation.turn, self._response_id
        if turn is not None and (turn.calls or (latest and (item.get("id") or "").endswith(latest))):
            return turn
        self._response_id = response_id_in(item.get("id"))
        if turn is None:
            self.is_cut, self.last_said = False, []
        elif (latest and self._response_id) or (turn.text and "role" in item):  # another's id, or a second message
            if not turn.text:  # Codex keeps the reasoning of a stream that failed, and asks again
                conversation.turn = None
            elif not self.is_cut:
                conversation.end_turn()
        return conversation.assistant()


def _reasoning(item: Json) -> str:
    if content := item.get("content"):
        return "".join([part["text"] for part in content])
    return unsealed(item.get("encrypted_content")) or "\n\n".join([part["text"] for part in item.get("summary") or ()])


def _parts(content: Any) -> list[Part]:
    return [content] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: Json) -> Part:
    kind = part["type"]
    if kind in ("input_text", "output_text", "text"):
        return string(part["text"])
    if kind == "refusal":
        return string(part["refusal"])
    if kind == "encrypted_content":  # Codex passes on a tool call's argument, which only OpenAI would have encrypted
        return string(part["encrypted_content"])
    if kind != "input_image":
        raise untranslatable(f"a part of type {shown(kind)}", "send text or images")
    if not part.get("image_url"):
        raise untranslatable("an image by its file_id", "send it as image_url")
    return image(part["image_url"])
