"""`rollstitch check` tells what an engine gives, and what mends each gap."""

import asyncio
import json
import subprocess
import sys

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from rollstitch import RollstitchError
from rollstitch.capture.check import CheckSettings, check_engine
from tests.capture.support import serving, url_of
from tests.capture.test_sglang import whole_chat
from tests.templates.engine import Reply, ScriptedVllm


class Engine(ScriptedVllm):
    """``edit`` changes each chat, and ``routes`` take the place of its own."""

    def __init__(self, model="llama3.1", edit=lambda body: body, key=None, routes=None, **sampler):
        super().__init__(lambda _: Reply("Red."), model)
        self._edit, self._key, self._overrides = edit, key, routes or {}
        vars(self._sampler).update(sampler)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "http" and (response := self._override(Request(scope))):
            return await response(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def _override(self, request):
        if (
            self._key
            and request.url.path != "/health"
            and request.headers.get("authorization") != f"Bearer {self._key}"
        ):
            return Response(status_code=401)
        return self._overrides.get(request.url.path)

    async def _render(self, request):
        rendered = json.loads((await super()._render(request)).body)
        return JSONResponse(rendered | {"sampling_params": rendered["sampling_params"] | self._sampler.defaults})

    async def _chat(self, request):
        body = await request.json()
        if body.get("top_logprobs"):
            return await super()._chat(request)
        if isinstance(edited := self._edit(body), Response):
            return edited
        request._json = edited
        return await super()._chat(request)


def without(name):
    return lambda body: {key: value for key, value in body.items() if key != name}


def cards(*names, owner="vllm"):
    return {"/v1/models": JSONResponse({"data": [{"id": n, "owned_by": owner, "max_model_len": 999} for n in names]})}


async def findings_of(engine, **settings):
    async with serving(engine) as url:
        return {each.topic: each for each in await check_engine(url, CheckSettings(upstream=[url], **settings))}


async def command(*flags):
    words = [sys.executable, "-m", "rollstitch", "check", *flags]
    return await asyncio.to_thread(subprocess.run, words, capture_output=True, text=True)


async def test_an_engine_with_all_its_flags_has_no_gap():
    findings = await findings_of(Engine(mode="processed_logprobs", key="k"), api_key="k")
    assert {topic for topic, each in findings.items() if each.level != "ok"} == {"versions", "template"}
    assert findings["engine"].fact == "vLLM, serving m with a context of 200,000 tokens"


@pytest.mark.parametrize(
    ("flaw", "topic", "cure"),
    [
        (lambda: {"edit": without("return_token_ids")}, "ids", "return_token_ids"),
        (lambda: {"mode": "raw_logits"}, "logprobs", "--logprobs-mode processed_logprobs"),
        (lambda: {"status": 400}, "logprobs", "--max-logprobs"),
        (lambda: {"defaults": {"temperature": 0.7}}, "sampling", "--generation-config vllm"),
        (lambda: {"defaults": {"top_k": 20}, "mode": "processed_logprobs"}, "sampling", "run's sampling"),
        (lambda: {"routes": {"/v1/chat/completions/render": Response(None, 404)}}, "rendering", "--enable-scale-out"),
        (lambda: {"edit": without("kv_transfer_params")}, "prompt-ids", "--enable-prompt-token-ids"),
        (
            lambda: {"edit": lambda body: Response(None, 400) if "tools" in body else body},
            "tools",
            "--tool-call-parser",
        ),
    ],
)
async def test_each_gap_names_its_cure(flaw, topic, cure):
    findings = await findings_of(Engine(**flaw()))
    assert [each.topic for each in findings.values() if each.level == "gap"] == [topic]
    assert cure in findings[topic].cure


async def test_a_template_that_drops_old_reasoning_needs_exact_continuation():
    template = (await findings_of(Engine("qwen3")))["template"]
    assert template.level == "note" and "reasoning" in template.fact and "--continuation exact" in template.cure


async def test_a_template_whose_ending_depends_on_the_history_cannot_be_continued():
    engine = Engine()
    rendering = engine.rendering
    engine.rendering = lambda chat: [*rendering(chat), len(json.dumps(chat["messages"])) % 256]
    template = (await findings_of(engine))["template"]
    assert template.level == "gap" and "tool calls (joint_unproved)" in template.fact


async def test_sglang_is_told_by_its_models_and_gets_its_own_cures():
    routes = cards("m", owner="sglang") | {"/server_info": JSONResponse({"version": "1.0.1"})}
    findings = await findings_of(Engine(edit=lambda _: whole_chat(), routes=routes))
    assert findings["engine"].fact.startswith("SGLang 1.0.1") and "--engine sglang" in findings["engine"].cure
    assert findings["ids"].level == "ok"
    assert findings["tools"].cure == "start SGLang with --tool-call-parser NAME"


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ({"key": "k"}, {}, "wants a key; give it as ROLLSTITCH_API_KEY or --api-key"),
        ({"key": "k"}, {"api_key": "other"}, "refuses the key"),
        ({"routes": cards("a", "b")}, {}, "serves several models; give --model one of a, b"),
        ({"routes": cards("a")}, {"model": "b"}, "does not serve 'b'"),
        ({"routes": cards("a", owner="llamacpp")}, {}, "calls itself 'llamacpp'"),
        ({"routes": {"/v1/models": Response("<html>")}}, {}, "lists no model"),
        ({"routes": {"/health": Response(None, 503)}}, {}, "/health answered 503; start the engine"),
        ({"edit": lambda _: Response("no chat template", 400)}, {}, "answered 400: no chat template"),
    ],
)
async def test_an_engine_that_cannot_be_checked_is_refused_in_clear_words(options, settings, words):
    with pytest.raises(RollstitchError) as refusal:
        await findings_of(Engine(**options), **settings)
    assert words in refusal.value.detail


async def test_a_frozen_engine_is_not_waited_for(closed_port):
    closed_port.listen()
    url = url_of(closed_port)
    with pytest.raises(RollstitchError, match="frozen"):
        await check_engine(url, CheckSettings(upstream=[url], timeout_seconds=0.1))


async def test_the_exit_status_tells_ready_from_a_gap_from_no_answer(closed_port):
    async with serving(Engine(edit=without("kv_transfer_params"))) as url:
        with_gap, allowed = await command("--upstream", url), await command("--upstream", url, "--allow", "prompt-ids")
    assert (with_gap.returncode, with_gap.stderr, allowed.returncode) == (1, "", 0)
    assert with_gap.stdout.startswith(f"{url}: 1 gap\n") and "-> start vLLM with --enable-prompt" in with_gap.stdout
    down = await command("--upstream", url_of(closed_port))
    assert (down.returncode, len(down.stderr.splitlines())) == (2, 1) and "cannot be reached" in down.stderr
