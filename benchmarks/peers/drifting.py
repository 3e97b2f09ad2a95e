"""An engine whose tokens are bytes, and whose every reply has one token that its text would not be split into."""

from fastapi import FastAPI, Request

TASK = "Count the files."
_START, _END, _DRIFTED = 256, 257, 258  # the last one spells "ok"


class DriftingEngine(FastAPI):
    def __init__(self) -> None:
        super().__init__()
        self.whole_renderings = 0  # of chats that go back to the task
        self.sequence: list[int] = []  # of the last call
        self.post("/v1/chat/completions")(self._chat)
        self.post("/v1/chat/completions/render")(self._render)
        self.post("/tokenize")(self._render)
        self.get("/v1/models")(lambda: {"data": [{"id": "policy", "max_model_len": 2**20}]})

    async def _render(self, request: Request) -> dict:
        chat = await request.json()
        self.whole_renderings += any(message["content"] == TASK for message in chat["messages"])
        ids = _rendering(chat)
        return {"token_ids": ids, "tokens": ids, "count": len(ids), "sampling_params": {"max_tokens": 2**20}}

    async def _chat(self, request: Request) -> dict:
        chat = await request.json()
        prompt = chat.get("kv_transfer_params", {}).get("prompt_token_ids") or _rendering(chat)
        ids = [_DRIFTED, *b", done", _END]
        self.sequence = prompt + ids
        choice = {"index": 0, "message": {"role": "assistant", "content": "ok, done"}, "finish_reason": "stop"}
        choice |= {"token_ids": ids, "logprobs": {"content": [{"token": "", "logprob": -0.5} for _ in ids]}}
        return {"model": "policy", "choices": [choice], "prompt_token_ids": prompt}


def _rendering(chat: dict) -> list[int]:
    turns = [[_START, *f"{each['role']}\n{each['content']}".encode(), _END, *b"\n"] for each in chat["messages"]]
    opening = [_START, *b"assistant\n"] if chat.get("add_generation_prompt", True) else []
    return [token for turn in turns for token in turn] + opening
