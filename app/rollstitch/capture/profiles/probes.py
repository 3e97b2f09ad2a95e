"""Finds out an engine's profile, from its own routes where it has them, and else from replies of one token."""

import math
from typing import Any

from rollstitch.capture.asking import Asker, Unanswered, context_in
from rollstitch.capture.dialects import DIALECTS
from rollstitch.capture.engines import ReplyReader
from rollstitch.capture.engines.grammar import GRAMMAR_FIELDS, ToolUse
from rollstitch.capture.engines.sampling import SETTINGS
from rollstitch.capture.profiles.profile import Json, Kind, Mode, Profile
from rollstitch.capture.recorder import log
from rollstitch.capture.settings import CaptureSettings
from rollstitch.records.capture import ENGINE_SENTINEL, HIGHEST_LOGPROB

_CHAT = "/v1/chat/completions"
_HEAD = 4
_WARM, _COLD = 2.0, 0.5
_LEAST_BEST_LOGPROB = -math.log(2**24)  # the best token has at least an even share of the vocabulary
_LEAST_SPREAD = 0.01
_CANNOT_TELL = (400, 403, 404, 405, 422, 501)  # any other error may pass, so nothing is concluded from it
_MISSHAPEN = (LookupError, TypeError, ValueError, AttributeError)
# SGLang's tool parsers that put a grammar on optional tools that are not strict.
_CONSTRAINING_PARSERS = ("glm47", "flint", "kimi_k3", "inkling", "inkling2", "ergo")
_NO_THINKING = {"enable_thinking": False, "thinking": False}  # a grammar starts only where reasoning ends


class Prober:
    def __init__(self, asker: Asker, settings: CaptureSettings, kind: Kind) -> None:
        self._asker, self._kind = asker, kind
        self._settings = settings.model_copy(update={"heads": _HEAD, "routes": False})
        self._dialect = DIALECTS[settings.engine][kind.route]
        self._request = self._dialect.probe | ({} if kind.model is None else {"model": kind.model})

    async def profile(self) -> Profile:
        """Raises `Unanswered` for a failure that may pass, such as a wrong key or an adapter that is not loaded."""
        profile = Profile(mode=_mode_of(await self._head(_WARM), await self._head(_COLD)))
        try:
            await (self._ask_vllm if self._settings.engine == "vllm" else self._ask_sglang)(profile)
        except _MISSHAPEN as error:
            log.warning("the engine describes itself in an unknown form: %a", error)
        return profile

    async def _head(self, temperature: float, **fields: Any) -> list[float]:
        """The best logprobs of a first token, best first. Empty if the engine does not give them."""
        dialect = self._dialect(self._request | fields, self._settings)
        # An engine that returns sampling masks refuses a call without a top_k.
        dialect.state_sampling({"temperature": temperature, "top_k": 4 * _HEAD})
        reader = ReplyReader(self._settings.engine, dialect.request)
        reader.add(await self._ask(self._kind.route, dialect.request, cannot_tell=(400, 422)) or [])
        values = [value for choice in reader.choices for value in choice.heads.logprobs]
        return sorted((value for value in values if isinstance(value, int | float)), reverse=True)[:_HEAD]

    async def _ask(self, route: str, request: Json | None = None, cannot_tell: tuple[int, ...] = _CANNOT_TELL) -> Any:
        try:
            return await self._asker.ask(route, request)
        except Unanswered as error:
            if error.status not in cannot_tell:
                raise
            log.info("%a", str(error))
            return None

    async def _ask_vllm(self, profile: Profile) -> None:
        kind = self._kind
        if kind.route == "/inference/v1/generate":  # it knows neither the model's defaults nor tools
            return
        request = self._request | _tools_like(kind.tools) | {"max_tokens": None}
        if rendered := await self._render(request):
            parameters = rendered["sampling_params"]
            profile.defaults = {name: parameters[name] for name in SETTINGS if name in parameters}
            profile.adds_grammar = bool(parameters.get("structured_outputs"))
        elif kind.tools.is_offered and not kind.tools.asks_for_grammar("vllm"):
            profile.adds_grammar = await self._constrains_optional_tools()
        if kind.route != _CHAT:  # only a chat hides that it ran out of tokens, behind `tool_calls`
            return
        if models := await self._ask("/v1/models"):
            profile.context = context_in(models)
        if rendered and profile.context:
            limit = int(rendered["sampling_params"].get("max_tokens", 16))
            if limit < profile.context - len(rendered["token_ids"]):
                profile.default_max_tokens = limit
                longer = await self._render(request | {"max_tokens": limit + 1})
                if longer and longer["sampling_params"].get("max_tokens", 16) == limit:
                    profile.most_tokens = limit

    async def _render(self, request: Json) -> Any:
        rendered = await self._ask(f"{self._kind.route}/render", request)
        return rendered[0] if isinstance(rendered, list) else rendered

    async def _constrains_optional_tools(self) -> bool | None:
        """vLLM joins its grammar for tools, if it has one, to the request's own. That then lets more tokens start."""

        async def tokens_allowed(**fields: Any) -> int:
            head = await self._head(1.0, structured_outputs={"regex": "a"}, chat_template_kwargs=_NO_THINKING, **fields)
            return sum(logprob > ENGINE_SENTINEL for logprob in head)

        alone = await tokens_allowed()
        if not 0 < alone < _HEAD:
            return None
        with_tools = await tokens_allowed(**_tools_like(self._kind.tools))
        return with_tools > alone if with_tools else None

    async def _ask_sglang(self, profile: Profile) -> None:
        info = (await self._ask("/server_info") or {}) | (await self._ask("/model_info") or {})
        preferred, tools = dict(info.get("preferred_sampling_params") or {}), self._kind.tools
        profile.shaped_by = ["strict_thinking"] * bool(info.get("enable_strict_thinking"))
        if self._kind.route != _CHAT:
            profile.defaults = preferred
        # A chat takes the model's own defaults, which no route shows, and few of the preferred ones.
        elif preferred.keys() & set(GRAMMAR_FIELDS) - {"regex", "ebnf"}:
            profile.adds_grammar = True
        elif "tool_call_parser" in info and tools.is_offered and not tools.asks_for_grammar("sglang"):
            profile.adds_grammar = info["tool_call_parser"] in _CONSTRAINING_PARSERS


def _mode_of(warm: list[float], cold: list[float]) -> Mode | None:
    """Temperature divides the distances between processed logprobs, and leaves those between raw ones alone."""
    if len(warm) < _HEAD or len(cold) < _HEAD or warm[-1] <= ENGINE_SENTINEL:
        return None
    for head in (warm, cold):
        if not _LEAST_BEST_LOGPROB < head[0] <= HIGHEST_LOGPROB or sum(map(math.exp, head)) > 1.05:
            return "logits"
    if (spread := warm[0] - warm[-1]) < _LEAST_SPREAD:
        return None
    # Halfway between the two ratios, as an engine's arithmetic differs a little from batch to batch.
    return "processed" if (cold[0] - cold[-1]) / spread > math.sqrt(_WARM / _COLD) else "raw"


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
