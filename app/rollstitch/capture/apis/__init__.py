"""What the agent speaks. Each API is a translation to one of the engine's paths, where capturing is written once."""

from rollstitch.capture.apis.api import Api
from rollstitch.capture.apis.chat import Chat
from rollstitch.capture.apis.messages.api import Messages, MessagesCount
from rollstitch.capture.apis.responses.api import Responses, ResponsesCount
from rollstitch.capture.engines.dialect import CHAT

APIS: dict[str, type[Api]] = {
    CHAT: Chat,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": MessagesCount,
    "/v1/responses": Responses,
    "/v1/responses/input_tokens": ResponsesCount,
}


def api_at(path: str) -> Api:
    return APIS.get(path, Api)(path)


__all__ = ["Api", "api_at"]
