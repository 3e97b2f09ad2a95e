"""A Messages request as a chat request."""

from functools import partial
from typing import Any

import orjson

from rollstitch.capture.apis.messages.tools import add_tool, choose
from rollstitch.capture.apis.translation.conversation import Conversation, Part, Turn, image
from rollstitch.capture.apis.translation.options import Options
from rollstitch.capture.apis.translation.refusals import read_each, read_field, string, untranslatable
from rollstitch.capture.apis.translation.spelling import unsealed
from rollstitch.capture.apis.translation.tools import Toolbox
from rollstitch.capture.fields import Json
from rollstitch.errors import Invalid, shown

_TRANSLATED = "thread system messages tools tool_choice mcp_servers stop_sequences thinking output_config output_format"
_IGNORED = (
    "metadata cache_control context_management container resumption service_tier speed inference_geo diagnostics "
    "billing_policy fallbacks fallback_credit_token server_timeout_minutes user_profile_id workspace_id"
)
_OWN = (*_TRANSLATED.split(), *_IGNORED.split())
_REFUSED = ("compaction",)
_BILLING = "x-anthropic-billing-header"  # Claude Code's line for Anthropic's accounts, which changes between calls


def chat_of(asked: Json, tools: Toolbox) -> Json:
    options, conversation = Options(asked, _OWN, _REFUSED), Conversation()
    read_field("thread", asked.get("thread"), _check_thread)
    read_field("thinking", asked.get("thinking"), lambda given: options.think(given["type"] != "disabled"))
    read_field("output_format", asked.get("output_format"), options.format)
    read_field("output_config", asked.get("output_config"), partial(_configure, options))
    if stops := asked.get("stop_sequences"):
        read_each("stop_sequences", stops, string)
        options.fields["stop"] = stops

    read_each("tools", asked.get("tools") or [], partial(add_tool, tools))
    if asked.get("mcp_servers"):
        tools.left_out.add("mcp")
    read_field("tool_choice", asked.get("tool_choice"), partial(choose, tools))

    read_field("system", asked.get("system"), partial(_add_system, conversation))
    read_each("messages", asked.get("messages"), partial(_add_message, conversation, tools))
    return options.fields | tools.fields() | conversation.fields(may_resume=True)


def _check_thread(thread: Json) -> None:
    """A request that creates one has the whole history. At this code, Anthropic's SDK sends such a request."""
    if thread["type"] != "create":
        raise Invalid("thread_not_found", "no thread is kept; send the whole history")


def _configure(options: Options, config: Json) -> None:
    options.effort(config.get("effort"))
    options.format(config.get("format"))


def _add_system(conversation: Conversation, content: Any) -> None:
    texts = map(string, _parts(content))
    conversation.system(text.partition("\n")[2] if text.startswith(_BILLING) else text for text in texts)


def _add_message(conversation: Conversation, tools: Toolbox, message: Json) -> None:
    role, content = message["role"], message["content"]
    if role == "assistant":
        _add_reply(conversation.assistant(), content)
    elif role == "system":
        _add_system(conversation, content)
    elif role != "user":
        raise ValueError(f"its role is {shown(role)}")
    elif isinstance(content, str) or not content:
        conversation.user(_parts(content))
    else:
        for block in content:
            if block["type"] == "tool_result":
                conversation.tool_result(block["tool_use_id"], _result(block, tools))
            else:
                conversation.user(_parts_of(block))


def _add_reply(turn: Turn, content: Any) -> None:
    if isinstance(content, str):
        turn.text += content
        return
    for block in content:
        kind = block["type"]
        if kind == "text":
            turn.text += block["text"]
        elif kind == "tool_use":
            turn.add_call(block["id"], block["name"], orjson.dumps(block["input"]).decode())
        elif kind == "thinking":
            turn.reasoning += block.get("thinking") or unsealed(block.get("signature"))
        elif kind == "redacted_thinking":
            turn.reasoning += unsealed(block["data"])
        else:
            raise untranslatable(f"an assistant's block of type {shown(kind)}")


def _result(result: Json, tools: Toolbox) -> str | list[Part]:
    content = result.get("content") or ""
    parts: list[Part] = ["Error:"] if result.get("is_error") else []
    if isinstance(content, str):
        return [*parts, content] if parts else content
    for block in content:
        parts += [tools.definition(block["tool_name"])] if block["type"] == "tool_reference" else _parts_of(block)
    return parts


def _parts(content: Any) -> list[Part]:
    return [content] if isinstance(content, str) else [part for block in content for part in _parts_of(block)]


def _parts_of(block: Json) -> list[Part]:
    kind = block["type"]
    if kind == "text":
        return [string(block["text"])]
    if kind == "image":
        return [_image(block["source"])]
    if kind == "document":
        return [string(block.get("title") or ""), string(block.get("context") or ""), *_document(block["source"])]
    if kind == "search_result":
        return [f"{block['title']} ({block['source']})", *_parts(block["content"])]
    raise untranslatable(f"a block of type {shown(kind)}")


def _image(source: Json) -> Json:
    if source["type"] == "base64":
        return image(f"data:{source['media_type']};base64,{source['data']}")
    if source["type"] == "url":
        return image(source["url"])
    raise untranslatable(f"an image from a source of type {shown(source['type'])}", "send it as base64")


def _document(source: Json) -> list[Part]:
    if source["type"] == "text":
        return [string(source["data"])]
    if source["type"] == "content":
        return _parts(source["content"])
    raise untranslatable("a document that is a PDF or a file", "send its text, or its pages as images")
