"""SGLang's paths, and how it is asked about itself."""

import sys
from typing import ClassVar

from rollstitch.capture.asking import context_in
from rollstitch.capture.engines.dialect import CHAT, Dialect
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.engines.grammar import GRAMMAR_FIELDS
from rollstitch.capture.engines.prober import Prober
from rollstitch.capture.engines.profile import Profile
from rollstitch.capture.engines.sglang.dialects import SglangChat, SglangGenerate
from rollstitch.capture.fields import Json

# The tool parsers that put a grammar on optional tools that are not strict.
_CONSTRAINING_PARSERS = ("glm47", "flint", "kimi_k3", "inkling", "inkling2", "ergo")


class Sglang(Engine):
    dialects: ClassVar[dict[str, type[Dialect]]] = {CHAT: SglangChat, "/generate": SglangGenerate}
    other_generating_paths = ("/v1/completions", "/vertex_generate", "/api/chat", "/api/generate")
    count_path = "/v1/tokenize"
    streams_live = False  # its chat streams can drop logprobs, and send their ids only at the end
    render_path, rendered_ids, renders_last_reply = "/v1/tokenize", "tokens", False
    ignored_by_chat = ("add_generation_prompt",)

    def as_prompt(self, ids: object) -> Json:
        return {"input_ids": ids}

    async def describe(self, prober: Prober, profile: Profile) -> None:
        info = (await prober.ask("/server_info") or {}) | (await prober.ask("/model_info") or {})
        preferred, tools = dict(info.get("preferred_sampling_params") or {}), prober.kind.tools
        if info.get("enable_strict_thinking"):
            profile.shaped_by = ["strict_thinking"]
        if prober.kind.path != CHAT:
            profile.defaults = preferred
        # A chat takes the model's own defaults, which no path shows, and few of the preferred ones.
        elif preferred.keys() & set(GRAMMAR_FIELDS) - {"regex", "ebnf"}:
            profile.adds_grammar = True
        elif "tool_call_parser" in info and tools.is_offered and not tools.is_binding:
            profile.adds_grammar = info["tool_call_parser"] in _CONSTRAINING_PARSERS
        if prober.kind.path == CHAT and (models := await prober.ask("/v1/models")):
            # A small pool for keys and values bounds a request too.
            profile.context = min(context_in(models), info.get("max_req_input_len") or sys.maxsize)
