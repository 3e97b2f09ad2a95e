"""vLLM's paths, and how it is asked about itself. It renders chats only with ``--enable-scale-out``."""

from typing import Any, ClassVar

from rollstitch.capture.asking import context_in
from rollstitch.capture.engines.dialect import CHAT, Dialect
from rollstitch.capture.engines.engine import Engine
from rollstitch.capture.engines.grammar import ToolUse
from rollstitch.capture.engines.prober import HEAD_SIZE, Prober
from rollstitch.capture.engines.profile import Profile
from rollstitch.capture.engines.sampling import SETTINGS
from rollstitch.capture.engines.vllm.dialects import VllmChat, VllmCompletions, VllmGenerate
from rollstitch.capture.engines.vllm.reply import needs_grammar
from rollstitch.capture.fields import Json
from rollstitch.records.capture import ENGINE_SENTINEL

_GENERATE = "/inference/v1/generate"
_DEFAULT_MAX_TOKENS = 16  # a rendering leaves out what is at its default
_NO_THINKING = {"enable_thinking": False, "thinking": False}  # a grammar starts only where reasoning ends


class Vllm(Engine):
    dialects: ClassVar[dict[str, type[Dialect]]] = {
        CHAT: VllmChat,
        "/v1/completions": VllmCompletions,
        _GENERATE: VllmGenerate,
    }
    other_generating_paths = ("/v1/messages", "/v1/responses", f"{CHAT}/batch", "/cohere/v2/chat", "/invocations")
    count_path = "/tokenize"
    streams_live = True
    render_path, rendered_ids, renders_last_reply = f"{CHAT}/render", "token_ids", True

    def as_prompt(self, ids: object) -> Json:
        return {"kv_transfer_params": {"prompt_token_ids": ids}}

    async def describe(self, prober: Prober, profile: Profile) -> None:
        kind = prober.kind
        if kind.path == _GENERATE:  # it knows neither the model's defaults nor tools
            return
        request = prober.request | _tools_like(kind.tools) | {"max_tokens": None}
        if rendered := await _render(prober, request):
            parameters = rendered["sampling_params"]
            profile.defaults = {name: parameters[name] for name in SETTINGS if name in parameters}
            profile.adds_grammar = bool(parameters.get("structured_outputs"))
        elif kind.tools.is_offered and not needs_grammar(kind.tools):
            profile.adds_grammar = await _constrains_optional_tools(prober)
        if kind.path != CHAT:  # only a chat hides that it ran out of tokens, behind `tool_calls`
            return
        if models := await prober.ask("/v1/models"):
            profile.context = context_in(models)
        if rendered and profile.context and (limit := _limit(rendered)) < profile.context - len(rendered["token_ids"]):
            profile.default_max_tokens = limit
            longer = await _render(prober, request | {"max_tokens": limit + 1})
            if longer and _limit(longer) == limit:
                profile.most_tokens = limit


async def _render(prober: Prober, request: Json) -> Any:
    rendered = await prober.ask(f"{prober.kind.path}/render", request)
    return rendered[0] if isinstance(rendered, list) else rendered


def _limit(rendered: Json) -> int:
    return int(rendered["sampling_params"].get("max_tokens", _DEFAULT_MAX_TOKENS))


async def _constrains_optional_tools(prober: Prober) -> bool | None:
    """vLLM joins its grammar for tools, if it has one, to the request's own. That then lets more tokens start."""

    async def tokens_allowed(**fields: Any) -> int:
        head = await prober.head(1.0, structured_outputs={"regex": "a"}, chat_template_kwargs=_NO_THINKING, **fields)
        return sum(logprob > ENGINE_SENTINEL for logprob in head)

    alone = await tokens_allowed()
    if not 0 < alone < HEAD_SIZE:
        return None
    with_tools = await tokens_allowed(**_tools_like(prober.kind.tools))
    return with_tools > alone if with_tools else None


def _tools_like(use: ToolUse) -> Json:
    """A stand-in, so that one agent's faulty tools cannot spoil what is remembered for all."""
    if use.choice is None:
        return {}
    named = {"type": "function", "function": {"name": "look"}}
    schema = {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]}
    function = {"name": "look", "parameters": schema} | ({"strict": True} if use.is_strict else {})
    return {
        "tools": [named | {"function": function}],
        "tool_choice": named if use.choice == "named" else use.choice,
        "parallel_tool_calls": not use.is_single,
    }
