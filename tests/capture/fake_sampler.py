"""Answers the middleware's probes as vLLM or SGLang would with these flags, for a model with one row of logits."""

from dataclasses import dataclass, field

import numpy as np
from starlette.responses import JSONResponse

LOGITS = np.array([9.0, 7.5, 7.0, 5.0, 4.0, 1.0])
PROMPT = [1, 2, 3]


@dataclass
class FakeSampler:
    mode: str = "raw_logprobs"
    logits: np.ndarray = field(default_factory=LOGITS.copy)
    defaults: dict = field(default_factory=dict)  # the model's generation config
    caps_max_tokens: bool = False
    renders: bool = True
    constrains_tools: bool = False
    reasons_first: bool = False  # a grammar then leaves the first token alone
    context: int = 2048
    info: dict = field(default_factory=dict)  # SGLang's
    status: int = 200
    asked: list = field(default_factory=list)

    async def answer(self, request):
        path, body = request.url.path, await request.json() if request.method == "POST" else {}
        self.asked.append((path, body))
        if self.status != 200 or (path.endswith("/render") and not self.renders):
            return JSONResponse({"error": "no"}, 404 if self.status == 200 else self.status)
        if path == "/v1/models":
            return JSONResponse({"data": [{"id": "m", "max_model_len": self.context}, {"id": "adapter"}]})
        if path.endswith("_info"):
            return JSONResponse(self.info)
        if path.endswith("/render"):
            rendered = {"token_ids": PROMPT, "sampling_params": self._parameters(body)}
            return JSONResponse(rendered if "messages" in body else [rendered])
        return JSONResponse(self._generated(body))

    def _constrains(self, body):
        choice, tools = body.get("tool_choice"), body.get("tools") or ()
        is_strict = any(tool["function"].get("strict") for tool in tools)
        is_asked = choice != "auto" or is_strict or not body.get("parallel_tool_calls")
        return bool(tools) and choice != "none" and (is_asked or self.constrains_tools)

    def _parameters(self, body):
        default = self.defaults.get("max_tokens")
        limits = (self.context - len(PROMPT), body.get("max_tokens") or default, self.caps_max_tokens and default)
        grammar = {"structured_outputs": {"structural_tag": "{}"}} if self._constrains(body) else {}
        return self.defaults | grammar | {"max_tokens": min(filter(None, limits))}

    def _generated(self, body):
        values = self.logits.copy()
        if body.get("structured_outputs") and not self.reasons_first:
            values[1 + self._constrains(body) :] = -np.inf
        if self.mode.startswith("processed"):
            values /= body.get("sampling_params", body)["temperature"]
        if self.mode.endswith("logprobs"):
            values -= np.logaddexp.reduce(values)
        row = list(enumerate(values.clip(-9999)[:5].tolist()))
        meta = {"completion_tokens": 1, "output_top_logprobs": [[[value, token, None] for token, value in row]]}
        if "input_ids" in body:
            return {"output_ids": [0], "meta_info": meta}
        if "return_meta_info" in body:
            return {"choices": [{"index": 0, "meta_info": meta}]}
        entries = [{"token": f"token_id:{token}", "logprob": value} for token, value in row]
        return {"choices": [{"index": 0, "logprobs": {"content": [entries[0] | {"top_logprobs": entries}]}}]}
