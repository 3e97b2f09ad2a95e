"""OpenAI's chat completions: completions whose choices hold a message."""

from rollstitch.capture.apis.api import Api
from rollstitch.capture.fields import Json, stated


class Chat(Api):
    chunk_object = "chat.completion.chunk"

    def parts_of(self, choice: Json) -> list[Json]:
        message, part = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
        words = stated(message, "role", "tool_calls")
        if calls := message.get("tool_calls"):
            words["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        return [
            # The SDK would count the logprobs of a choice's first chunk twice.
            part | {"delta": {"role": message.get("role", "assistant")}},
            part | {"delta": words, "logprobs": choice.get("logprobs")},
            part | {"delta": {}} | stated(choice, "message", "logprobs"),
        ]
