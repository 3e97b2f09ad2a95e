"""The fields of a chat request beside its messages and tools."""

from collections.abc import Collection

from rollstitch.capture.apis.translation.refusals import untranslatable
from rollstitch.capture.engines.coercion import coerced
from rollstitch.capture.fields import Json, stated

_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss refuses all but low, medium and high
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's, and DeepSeek's and Kimi's


class Options:
    """A field that is not the API's ``own`` goes to the engine as it is, as do those that a chat has too."""

    def __init__(self, asked: Json, own: Collection[str], refused: Collection[str]) -> None:
        self.fields: Json = coerced(stated(asked, *own, *refused))
        for name in refused:
            if asked.get(name):
                raise untranslatable(name)
        if self.fields.get("n", 1) != 1:
            raise untranslatable("n", "this API has one reply for each call, so leave it out")
        if self.fields.get("stream"):
            self.fields["stream_options"] = {"include_usage": True}

    def think(self, is_on: bool) -> None:
        given = self.fields.get("chat_template_kwargs", {})
        self.fields["chat_template_kwargs"] = dict.fromkeys(_THINKING_SWITCHES, is_on) | given

    def effort(self, level: str | None) -> None:
        if level == "none":
            self.think(False)
        elif level is not None:
            self.fields.setdefault("reasoning_effort", _EFFORTS.get(level, level))

    def format(self, given: Json | None) -> None:
        if given is None or given["type"] == "text":
            return
        if given["type"] == "json_schema":
            described = {"name": "output", "schema": given["schema"]} | stated(given, "type")
            self.fields["response_format"] = {"type": "json_schema", "json_schema": described}
        elif given["type"] == "json_object":
            self.fields["response_format"] = {"type": "json_object"}
        else:
            raise untranslatable(f"a format of type {given['type']!a:.60}", "use json_schema")
