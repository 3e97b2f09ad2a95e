"""OpenAI's chat completions: completions whose choices hold a message."""

from rollstitch.capture.apis.api import Json
from rollstitch.capture.apis.completions import Completions, stated_but


class Chat(Completions):
    chunk_object = "chat.completion.chunk"

    def parts_of(self, choice: Json) -> list[Json]:
        message, part = choice["message"], {"index": choice["index"], "logprobs": None, "finish_reason": None}
        words = stated_but(message, "role", "tool_calls")
        if calls := message.get("tool_calls"):
            words["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        return [
            # The SDK would count the logprobs of a choice's first chunk twice.
            part | {"delta": {"role": message.get("role", "assistant")}},
            part | {"delta": words, "logprobs": choice.get("logprobs")},
            part | {"delta": {}} | stated_but(choice, "message", "logprobs"),
        ]
