"""A chat template that TRL ships, rendered by the rules of transformers and vLLM, and a small tokenizer for it."""

import json
import re
from datetime import date
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

jinja2 = pytest.importorskip("jinja2")
pytest.importorskip("tokenizers")
if (_trl := find_spec("trl")) is None:  # found, not imported, so that it needs none of its dependencies
    pytest.skip("trl is not installed", allow_module_level=True)

from jinja2.sandbox import ImmutableSandboxedEnvironment  # noqa: E402

from rollstitch.text.tokenizer import Tokenizer  # noqa: E402
from tests.support import byte_tokenizer  # noqa: E402

FOLDER = Path(_trl.origin).with_name("chat_templates")
IMAGE, IMAGE_TOKENS = "<|image_pad|>", 4
_MARKUP = re.compile(r"<\|?[/\w:]+\|?>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|\[gMASK\]")
_LOOPS_OVER_PARTS = re.compile(r"""for \w+ in \w+(\.content|\[['"]content['"]\])""")
_OPEN_END = "CONTINUE_FINAL_MESSAGE_TAG "
# As today's tokenizers do, it joins a mark to the word after it, and line ends to the marks before them.
_PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = "The user wants me to look at the file, then run the command and say what it does.\n\nDone. More. "


class Template:
    def __init__(self, source, markup=(), bos="<s>", eos="</s>"):
        self._source, self._ends = source, {"bos_token": bos, "eos_token": eos}
        self._compiled = _environment().from_string(re.sub(r"({%-?\s*(?:end)?)generation\b", r"\1with", source))
        markup = sorted({*_MARKUP.findall(source), *markup, bos, eos, IMAGE})
        self._tokenizer, self._spellings = _tokenizer(source, markup)
        self._first_markup = len(self._spellings) - len(markup)

    def encode(self, text):
        return list(self._tokenizer.encode(text).ids)

    def decode(self, ids):
        return b"".join(map(self.bytes_of, ids)).decode(errors="replace")

    def bytes_of(self, token):
        return self._spellings[token]

    def spelt_out(self, token):
        """The same text as a token for each byte, which the tokenizer would never give."""
        return [token] if token >= self._first_markup else list(self.bytes_of(token))

    def render(self, request):
        """The text of a chat request's prompt."""
        messages = self._conversation(request["messages"])
        if is_open := request.get("continue_final_message"):
            last = messages[-1]
            holder, key = (last, "content") if isinstance(last["content"], str) else (last["content"][-1], "text")
            holder[key] += _OPEN_END
        variables = self._ends | {name: request[name] for name in ("documents", "reasoning_effort") if name in request}
        text = self._compiled.render(
            messages=messages,
            tools=request.get("tools") and list(map(_tool, request["tools"])),
            add_generation_prompt=request.get("add_generation_prompt", True),
            **variables | (request.get("chat_template_kwargs") or {}),
        )
        if is_open:
            at = text.rindex(_OPEN_END.strip())
            text = text[:at] if text.startswith(_OPEN_END, at) else text[:at].rstrip()
        return text.replace(IMAGE, IMAGE * IMAGE_TOKENS)

    def _conversation(self, given):
        messages = list(map(self._message, given))
        if any(each["role"] == "developer" for each in messages) and not re.search("['\"]developer['\"]", self._source):
            rules = [_text(each["content"]) for each in messages if each["role"] in ("system", "developer")]
            others = [each for each in messages if each["role"] not in ("system", "developer")]
            return [{"role": "system", "content": "\n\n".join(rules)}, *others]
        return messages

    def _message(self, given):
        content = given.get("content")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
        parts = [{"type": "text", "text": part["text"]} if "text" in part else {"type": "image"} for part in parts]
        takes_parts = _LOOPS_OVER_PARTS.search(self._source) and given["role"] != "tool"
        if takes_parts and IMAGE not in self._source:  # any model here can see
            parts = [part if "text" in part else {"type": "text", "text": IMAGE} for part in parts]
        message = {"role": given["role"], "content": parts if takes_parts else _text(parts)}
        message |= {name: given[name] for name in ("name", "tool_call_id") if given.get(name)}
        if reasoning := given.get("reasoning") or given.get("reasoning_content"):
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls := given.get("tool_calls"):
            message["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": _object(call["function"].get("arguments"))}}
                for call in calls
            ]
        return message


@cache
def shipped(name, markup=(), bos="<s>", eos="</s>"):
    return Template((FOLDER / f"{name}.jinja").read_text(), markup, bos, eos)


def _text(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", IMAGE) for part in content)


def _tool(tool):
    function = {name: tool["function"].get(name) for name in ("name", "description", "parameters")}
    return {"type": "function", "function": function}


def _object(arguments):
    try:
        value = json.loads(arguments)
    except (TypeError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


@cache
def _environment():
    def refuse(words):
        raise jinja2.TemplateError(words)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": refuse, "strftime_now": date(2026, 1, 1).strftime}
    return environment


def _tokenizer(source, markup):
    """A byte-level BPE that merges the template's own words, and each token's bytes."""
    definition = byte_tokenizer()
    letters = {byte: letter for letter, byte in definition["model"]["vocab"].items()}
    spellings, merges = [bytes([byte]) for byte in range(256)], []

    def written(spelling):
        return "".join(letters[byte] for byte in spelling)

    words = re.findall(rb" ?[A-Za-z]+| ?[\"{}:,]+|\n+", (source + _WORDS).encode())
    for start in sorted({word[:end] for word in words for end in range(2, len(word) + 1)}, key=lambda s: (len(s), s)):
        spellings.append(start)
        merges.append([written(start[:-1]), written(start[-1:])])
    definition["model"] |= {"vocab": {written(each): at for at, each in enumerate(spellings)}, "merges": merges}
    split = {"type": "Split", "pattern": {"Regex": _PIECES}, "behavior": "Isolated", "invert": False}
    bytewise = definition["pre_tokenizer"] | {"use_regex": False}
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, bytewise]}
    flags = definition["added_tokens"][0]
    definition["added_tokens"] = [flags | {"id": at, "content": each} for at, each in enumerate(markup, len(spellings))]
    return Tokenizer(json.dumps(definition)).engine, spellings + [each.encode() for each in markup]
