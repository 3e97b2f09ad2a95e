"""What to add to each generating route's request so that it returns tokens, and how to take that out of its reply."""

from rollstitch.capture.dialects.dialect import Dialect
from rollstitch.capture.dialects.sglang import SglangChat, SglangGenerate
from rollstitch.capture.dialects.vllm import VllmChat, VllmCompletions, VllmGenerate

DIALECTS: dict[str, dict[str, type[Dialect]]] = {
    "vllm": {
        "/v1/chat/completions": VllmChat,
        "/v1/completions": VllmCompletions,
        "/inference/v1/generate": VllmGenerate,
    },
    "sglang": {"/v1/chat/completions": SglangChat, "/generate": SglangGenerate},
}

# Routes of either engine that generate. Under a rollout's URL each is captured or refused, never passed on.
GENERATING_ROUTES = frozenset().union(*DIALECTS.values()) | {
    "/v1/messages",
    "/v1/responses",
    "/v1/chat/completions/batch",
    "/cohere/v2/chat",
    "/invocations",
    "/vertex_generate",
    "/api/chat",
    "/api/generate",
}

__all__ = ["DIALECTS", "GENERATING_ROUTES", "Dialect"]
