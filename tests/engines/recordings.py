"""The recorded replies, and a plain reading of them that shares nothing with the readers."""

import gzip
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rollstitch.capture.engines import read_reply

FOLDER = Path(__file__).parents[1] / "data" / "engines"


@dataclass
class Recording:
    engine: str
    name: str
    path: str
    status: int
    request: dict
    response: str
    truth: dict = field(default_factory=dict)

    @property
    def events(self):
        """Parsed afresh, so that a test may change them."""
        if self.request.get("stream"):
            return [json.loads(line[6:]) for line in self.response.split("\n") if line.startswith("data: {")]
        reply = json.loads(self.response)
        return reply if isinstance(reply, list) else [reply]

    def read(self, response=None, **changes):
        """``changes`` are to the request."""
        response = self.response if response is None else response
        prompt = self.truth.get("true_prompt_token_ids")
        return read_reply(self.engine, self.request | changes, response, "r", "c", prompt_token_ids=prompt)


def _load(engine, file):
    lines = gzip.decompress((FOLDER / file).read_bytes()).splitlines()
    return {row["name"]: Recording(engine, **row) for row in map(json.loads, lines)}


VLLM, LLAMA = _load("vllm", "vllm.jsonl.gz"), _load("llama.cpp", "llama_cpp.jsonl.gz")
RECORDED = VLLM | LLAMA


def plain(value):
    """With lists in place of arrays, so that `==` compares."""
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [plain(inner) for inner in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def rows_of(carrier):
    carrier, at, rows = plain(carrier), 0, []
    entries = list(zip(carrier["ids"], carrier["logprobs"], strict=True)) if "logprobs" in carrier else carrier["ids"]
    for count in carrier["counts"]:
        rows.append(entries[at : at + count])
        at += count
    return rows


def text_of(capture):
    messages = [item for item in capture["output_items"] if item["type"] == "message"]
    return "".join(part["text"] for message in messages for part in message["content"])
