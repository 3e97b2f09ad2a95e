"""How each model writes a reply: as pieces of text, each with what the engine's parsers make of it.

A piece is markup (None), the name of the field that holds its text, or the delta that its last byte completes.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tests.templates.template import Template, shipped


@dataclass
class Reply:
    text: str = ""
    reasoning: str = ""
    calls: Sequence[tuple[str, dict | str]] = ()  # each tool's name, and its arguments as a value or as JSON
    drifts: bool | None = None  # None leaves it to the engine
    end: str | None = None  # in place of the model's usual last token


@dataclass(frozen=True)
class Model:
    template: Template
    opening: Callable  # (reply, prompt): the pieces before its text
    closing: Callable  # (reply): those after it, of which the last is the end token


def _json(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _called(before, name, arguments, after=""):
    return [(before, {"name": name}), (_json(arguments), "arguments"), (after, None)]


def _qwen3():
    def opening(reply, prompt):
        if prompt.endswith("</think>\n\n"):
            return []
        return [("<think>\n", None), (reply.reasoning, "reasoning"), ("\n</think>\n\n", None)]

    def closing(reply):
        pieces = []
        for name, arguments in reply.calls:
            before = "\n" * bool(reply.text or pieces) + f'<tool_call>\n{{"name": "{name}", "arguments": '
            pieces += _called(before, name, arguments, "}\n</tool_call>")
        return [*pieces, ("<|im_end|>", None)]

    return Model(shipped("qwen3", ("<|endoftext|>",)), opening, closing)


def _llama():
    def closing(reply):
        calls = [_called(f'{{"name": "{name}", "parameters": ', name, given, "}") for name, given in reply.calls]
        return [*(piece for call in calls for piece in call), ("<|eot_id|>", None)]

    return Model(shipped("llama3_1", bos="<|begin_of_text|>", eos="<|eot_id|>"), lambda *_: [], closing)


def _glm():
    def opening(reply, prompt):
        thinking = [("\n<think>", None), (reply.reasoning, "reasoning"), ("</think>", None)]
        return [*([] if prompt.endswith("</think>") else thinking), ("\n" * bool(reply.text), None)]

    def closing(reply):
        pieces = []
        for name, arguments in reply.calls:
            values = json.loads(_json(arguments)).items()
            pairs = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{_json(each)}</arg_value>\n" for key, each in values)
            pieces += [(f"\n<tool_call>{name}\n", {"name": name})]
            pieces += [(f"{pairs}</tool_call>", {"arguments": _json(arguments)})]
        return [*pieces, ("<|observation|>" if reply.calls else "<|user|>", None)]

    return Model(shipped("glm4moe", ("<|endoftext|>",)), opening, closing)


def _deepseek():
    def mark(words):
        return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"

    def opening(reply, prompt):
        return [(reply.reasoning, "reasoning"), ("</think>", None)] if prompt.endswith("<think>") else []

    def closing(reply):
        pieces = []
        for name, arguments in reply.calls:
            pieces += _called(mark("tool call begin") + name + mark("tool sep"), name, arguments, mark("tool call end"))
        if pieces:
            pieces = [(mark("tool calls begin"), None), *pieces, (mark("tool calls end"), None)]
        return [*pieces, (mark("end of sentence"), None)]

    # V3.1's own template takes arguments only as text, and vLLM gives it objects. This one takes those.
    template = shipped("deepseekv3_v5_training", bos=mark("begin of sentence"), eos=mark("end of sentence"))
    return Model(template, opening, closing)


def _gpt_oss():
    next_message = ("<|end|><|start|>assistant", None)

    def opening(reply, _):
        pieces = [("<|channel|>analysis<|message|>", None), (reply.reasoning, "reasoning"), next_message]
        channel = f"<|channel|>{'commentary' if reply.calls else 'final'}<|message|>"
        return [*(pieces if reply.reasoning else []), (channel * bool(reply.text or not reply.calls), None)]

    def closing(reply):
        if not reply.calls:
            return [("<|return|>", None)]
        ((name, arguments),) = reply.calls  # it stops at its first call
        header = f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
        return [*([next_message] if reply.text else []), *_called(header, name, arguments), ("<|call|>", None)]

    return Model(shipped("gptoss", ("<|constrain|>",), eos="<|return|>"), opening, closing)


MODELS = {"qwen3": _qwen3, "llama3.1": _llama, "glm": _glm, "deepseek": _deepseek, "gpt-oss": _gpt_oss}
