"""How an engine treats one kind of call. None is what it could not tell."""

from dataclasses import dataclass, field
from typing import Literal

from rollstitch.capture.engines.errors import Misconfigured
from rollstitch.capture.engines.grammar import ToolUse
from rollstitch.capture.fields import Json
from rollstitch.errors import RollstitchError

Mode = Literal["raw", "processed", "logits"]


@dataclass(frozen=True, slots=True)
class Kind:
    path: str
    model: str | None
    tools: ToolUse


@dataclass(slots=True)
class Profile:
    mode: Mode | None = None
    defaults: Json = field(default_factory=dict)  # sampling parameters, in the engine's words
    adds_grammar: bool | None = None  # to a call that states none itself
    shaped_by: list[str] = field(default_factory=list)
    context: int | None = None
    default_max_tokens: int | None = None
    most_tokens: int | None = None  # whatever a request asks for
    refusal: RollstitchError | None = None  # for the agent, while too little is known to let a call through

    def logprobs_mode(self, stated: str | None) -> str | None:
        """Raises the error for the agent if no capture of this engine could be true to the settings."""
        if self.refusal is not None:
            raise self.refusal
        if self.mode == "logits":
            cure = "start vLLM with --logprobs-mode raw_logprobs or processed_logprobs"
            raise Misconfigured("engine_sends_logits", f"the engine sends logits in place of logprobs; {cure}")
        if stated and self.mode and stated != self.mode:
            detail = f"logprobs_mode is set to {stated}, but the engine's logprobs are {self.mode}"
            raise Misconfigured("wrong_logprobs_mode", f"{detail}; remove the setting, or change the engine's mode")
        return self.mode or stated

    def max_tokens(self, asked: int | None, prompt_length: int) -> int | None:
        room = None if self.context is None else max(self.context - prompt_length, 0)
        limits = (self.default_max_tokens if asked is None else asked, self.most_tokens, room)
        return min((limit for limit in limits if limit is not None), default=None)
