"""An engine that answers exactly the requests that a real vLLM once answered, with its replies.

To record again, start vLLM as examples/README.md does for continuation, add --trust-request-chat-template and
--override-generation-config '{"temperature": 0.7}', delete the tape, and run these tests with RECORD_FROM_VLLM set to
its URL.
"""

import gzip
import json
import os
from pathlib import Path

import httpx
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

FILE = Path(__file__).with_name("vllm-0.32.0.json.gz")
# It reaches vLLM as allowed_token_ids. Under that name it would mask the rollout, as forced tokens do.
UNSEEN_ALLOWED_IDS = "models_own_ids"


class Tape:
    def __init__(self):
        self.live_url = os.environ.get("RECORD_FROM_VLLM")
        self.replies = json.loads(gzip.decompress(FILE.read_bytes())) if FILE.exists() else {}

    async def reply(self, method, path, body):
        if body:
            body = {"allowed_token_ids" if name == UNSEEN_ALLOWED_IDS else name: value for name, value in body.items()}
        key = f"{method} {path} {json.dumps(body)}"
        if self.live_url and key not in self.replies:
            async with httpx.AsyncClient(timeout=300) as http:
                reply = await http.request(method, self.live_url + path, json=body)
            self.replies[key] = [reply.status_code, reply.headers["content-type"], reply.text]
            FILE.write_bytes(gzip.compress(json.dumps(self.replies, indent=0).encode(), mtime=0))
        return self.replies[key]


class TapedVllm(Starlette):
    def __init__(self, tape):
        super().__init__(
            routes=[Route("/health", Response()), Route("/{path:path}", self._answer, methods=["GET", "POST"])]
        )
        self.tape, self.requests, self.unrecorded = tape, [], []
        self.edit = lambda path, body: (path, body)
        self.edit_reply = lambda text: text

    async def render(self, request):
        return json.loads((await self.tape.reply("POST", "/v1/chat/completions/render", request))[2])["token_ids"]

    async def _answer(self, request):
        self.requests.append((request.url.path, await request.json() if request.method == "POST" else None))
        try:
            status, kind, text = await self.tape.reply(request.method, *self.edit(*self.requests[-1]))
        except KeyError as error:
            self.unrecorded.append(error)
            raise
        return Response(self.edit_reply(text), status, media_type=kind)
