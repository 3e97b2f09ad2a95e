"""An engine that behaves like vLLM 0.32 with --enable-scale-out, on a real template, and says what a script tells it.

It logs every token that it ran and sampled, so that a test can hold a sample against the truth.
"""

import codecs
import json
import random
import uuid
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from tests.capture.fake_sampler import FakeSampler
from tests.templates.models import MODELS, Reply
from tests.templates.template import IMAGE, IMAGE_TOKENS

__all__ = ["Generation", "Reply", "ScriptedVllm"]


@dataclass
class Generation:
    request: dict
    prompt: list[int]
    generated: list[int]
    logprobs: list[float]

    @property
    def sequence(self):
        return self.prompt + self.generated


class Refusal(Exception):
    pass


class ScriptedVllm(Starlette):
    """``script`` takes a chat request and gives a `Reply`. With ``drifts``, some of its tokens are spelt out."""

    def __init__(self, script, model="qwen3", *, drifts=False, context=200_000, name="m"):
        routes = [
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
            Route("/v1/chat/completions/render", self._render, methods=["POST"]),
            Route("/tokenize", self._tokenize, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/health", lambda _: JSONResponse(None)),
        ]
        super().__init__(routes=routes, exception_handlers={Refusal: _refuse})
        self.script, self.drifts, self.context, self.name = script, drifts, context, name
        self.model = MODELS[model]() if isinstance(model, str) else model
        self.template = self.model.template
        self.log = []  # a Generation for each chat but the probes
        self.asked = []  # the path and the body of every other request
        self.breaks_off = False  # a stream then has an error in place of its last token
        self.call_id = lambda index: f"chatcmpl-tool-{uuid.uuid4().hex[:16]}"
        self._sampler, self._random = FakeSampler(), random.Random(0)

    def rendering(self, request):
        try:
            return self.template.encode(self.template.render(request))
        except Exception as error:
            raise Refusal(str(error)) from None

    def assert_exact(self, sample, generations=None):
        """The sample trains all that these calls sampled and nothing else, each behind the prompt that it ran on."""
        generations = self.log if generations is None else generations
        ids, mask, logprobs = sample.token_ids.tolist(), np.zeros(len(sample.token_ids), bool), []
        assert self.template.decode(ids) == self.template.decode(generations[-1].sequence)
        for each in generations:
            assert ids[: len(each.sequence)] == each.sequence
            mask[len(each.prompt) : len(each.sequence)] = True
            logprobs += each.logprobs
        assert sample.loss_mask.astype(bool).tolist() == mask.tolist()
        assert sample.logprobs[mask].tolist() == logprobs

    async def _models(self, request):
        self.asked.append((request.url.path, None))
        card = {"id": self.name, "object": "model", "created": 0, "owned_by": "vllm", "max_model_len": self.context}
        return JSONResponse({"object": "list", "data": [card]})

    async def _tokenize(self, request):
        self.asked.append((request.url.path, body := await request.json()))
        ids = self.rendering(body) if "messages" in body else self.template.encode(body["prompt"])
        return JSONResponse({"count": len(ids), "max_model_len": self.context, "tokens": ids, "token_strs": None})

    async def _render(self, request):
        self.asked.append((request.url.path, body := await request.json()))
        prompt, room = self._prompt(body)
        features = None
        if images := _images(body):
            offsets = np.flatnonzero(np.array(prompt) == self.template.encode(IMAGE)[0])[::IMAGE_TOKENS].tolist()
            features = {
                "mm_hashes": {"image": [sha256(json.dumps(image).encode()).hexdigest() for image in images]},
                "mm_placeholders": {"image": [{"offset": offset, "length": IMAGE_TOKENS} for offset in offsets]},
            }
        return JSONResponse({"token_ids": prompt, "features": features, "sampling_params": {"max_tokens": room}})

    def _prompt(self, body):
        """And how many tokens may follow it."""
        if body.get("continue_final_message") and body.get("add_generation_prompt", True):
            raise Refusal("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
        limit, context = body.get("max_completion_tokens") or body.get("max_tokens"), self.context
        if limit and limit > context:
            raise Refusal(f"max_tokens={limit} cannot be greater than max_model_len={context}.")
        given = None if _images(body) else (body.get("kv_transfer_params") or {}).get("prompt_token_ids")
        prompt = given or self.rendering(body)
        if len(prompt) == context:
            raise Refusal(f"The prompt (length {context}) plus 1 output token is longer than the maximum model length.")
        if len(prompt) > context and given:
            raise Refusal(f"Input length ({len(prompt)}) exceeds model's maximum context length ({context}).")
        if len(prompt) > context:
            raise Refusal(
                f"This model's maximum context length is {context} tokens. However, your prompt contains "
                f"{len(prompt)} input tokens, which exceeds this limit even without any output tokens."
            )
        return prompt, min(limit or context, context - len(prompt))

    async def _chat(self, request):
        body, is_probe = await request.json(), "x-rollstitch-probe" in request.headers
        if is_probe and body.get("top_logprobs"):
            return await self._sampler.answer(request)
        prompt, room = self._prompt(body)
        tokens, deltas, ending = self._generate(body, prompt, room)
        logprobs = [-self._random.randrange(1, 256) / 64 for _ in tokens]  # exact as float32
        if not is_probe:
            self.log.append(Generation(body, prompt, tokens, logprobs))

        def choice(start, stop):
            entries = [self._entry(body, *pair) for pair in zip(tokens[start:stop], logprobs[start:stop], strict=True)]
            return {
                "index": 0,
                "logprobs": {"content": entries} if body.get("logprobs") else None,
                "token_ids": tokens[start:stop] if body.get("return_token_ids") else None,
            } | (ending if stop == len(tokens) else {"finish_reason": None})

        frame = {"id": f"chatcmpl-{uuid.uuid4().hex[:16]}", "created": 0, "model": body.get("model") or self.name}
        head = {"prompt_token_ids": prompt if body.get("return_token_ids") else None}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens), "total_tokens": len(prompt + tokens)}
        if not body.get("stream"):
            choices = [choice(0, len(tokens)) | {"message": _message(deltas)}]
            return JSONResponse(frame | head | {"object": "chat.completion", "choices": choices, "usage": usage})
        opening = {"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        events = [head | {"choices": [opening]}]
        events += [{"choices": [choice(at, at + 1) | {"delta": delta}]} for at, delta in enumerate(deltas)]
        if (body.get("stream_options") or {}).get("include_usage"):
            events.append({"choices": [], "usage": usage})

        async def stream():
            for event in events:
                if self.breaks_off and event["choices"][0]["finish_reason"]:
                    yield 'data: {"error": {"message": "The engine died."}}\n\n'
                    break
                yield f"data: {json.dumps(frame | {'object': 'chat.completion.chunk'} | event)}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(stream(), media_type="text/event-stream")

    def _entry(self, body, token, logprob):
        def described(token, logprob):
            spelling = self.template.bytes_of(token)
            name = f"token_id:{token}" if body.get("return_tokens_as_token_ids") else spelling.decode(errors="replace")
            return {"token": name, "logprob": logprob, "bytes": list(spelling)}

        rivals = [described((token + rank) % 256, -8.0 - rank) for rank in range(1, body.get("top_logprobs") or 0)]
        row = [described(token, logprob), *rivals] if body.get("top_logprobs") else []
        return described(token, logprob) | {"top_logprobs": row}

    def _generate(self, body, prompt, room):
        """The tokens, a delta for each, and how they ended."""
        reply, template, model = self.script(body), self.template, self.model
        opening = [] if body.get("continue_final_message") else model.opening(reply, template.decode(prompt[-16:]))
        *closing, (end, _) = model.closing(reply)
        pieces = [*opening, (reply.text, "content"), *closing, (reply.end or end, None)]
        tokens = template.encode("".join(text for text, _ in pieces))
        if self.drifts if reply.drifts is None else reply.drifts:
            spellings = list(map(template.spelt_out, tokens))
            chosen = [at for at, spelling in enumerate(spellings) if len(spelling) > 1][::3]
            for at in reversed(chosen):
                tokens[at : at + 1] = spellings[at]
        deltas = _deltas(pieces, [len(template.bytes_of(token)) for token in tokens], self.call_id)
        ending = {"finish_reason": "tool_calls" if reply.calls else "stop", "stop_reason": None}
        if len(tokens) > room:
            tokens, deltas, ending = tokens[:room], deltas[:room], ending | {"finish_reason": "length"}
        stops = body.get("stop") or []
        if stopped := _stop(deltas, [stops] if isinstance(stops, str) else stops):
            deltas, stop = stopped
            return tokens[: len(deltas)], deltas, {"finish_reason": "stop", "stop_reason": stop}
        return tokens, deltas, ending


def _refuse(_, error):
    return JSONResponse({"error": {"message": str(error), "type": "BadRequestError", "param": None, "code": 400}}, 400)


def _images(body):
    contents = [message.get("content") for message in body["messages"]]
    return [part for content in contents if isinstance(content, list) for part in content if "image_url" in part]


def _deltas(pieces, sizes, call_id):
    """What the parsers give for tokens of these sizes in bytes."""
    marked = []  # each byte, with its meaning
    for text, meaning in pieces:
        spelling = text.encode()
        is_early = [isinstance(meaning, dict) and at < len(spelling) - 1 for at in range(len(spelling))]
        marked += [(bytes([byte]), None if early else meaning) for byte, early in zip(spelling, is_early, strict=True)]
    remaining, decoder, index, deltas = iter(marked), codecs.getincrementaldecoder("utf-8")(), -1, []
    for size in sizes:
        deltas.append(delta := {})
        for byte, meaning in (next(remaining) for _ in range(size)):
            said = {meaning: decoder.decode(byte)} if isinstance(meaning, str) else meaning or {}
            for field, text in said.items():
                if field == "name":
                    index += 1
                    call = {"index": index, "id": call_id(index), "type": "function"}
                    delta.setdefault("tool_calls", []).append(call | {"function": {"name": text, "arguments": ""}})
                elif field == "arguments":
                    calls = delta.setdefault("tool_calls", [{"index": index, "function": {"arguments": ""}}])
                    calls[-1]["function"]["arguments"] += text
                else:
                    delta[field] = delta.get(field, "") + text
    return deltas


def _stop(deltas, stops):
    """The deltas through the token that completes a stop string, less that string."""
    text = ""
    for count, delta in enumerate(deltas, 1):
        text += delta.get("content", "")
        if found := [stop for stop in stops if stop in text]:
            left, kept = text.index(found[0]), []
            for each in deltas[:count]:
                kept.append(each | {"content": each["content"][:left]} if "content" in each else each)
                left -= len(kept[-1].get("content", ""))
            return kept, found[0]
    return None


def _message(deltas):
    words = {field: "".join(delta.get(field, "") for delta in deltas) or None for field in ("content", "reasoning")}
    calls = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append({"id": call["id"], "type": "function", "function": dict(call["function"])})
        else:
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
    return {"role": "assistant", "refusal": None} | words | ({"tool_calls": calls} if calls else {})
