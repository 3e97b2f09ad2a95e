"""`rollstitch chat prepare` beside `tokenizers` batch-encoding every prefix alone, and its memory as a corpus grows.

Ours is the whole command, from starting Python to the finished adaptive pack. The baseline is only the library's
fastest batch call, on prefixes that are already rendered. Both use every core. Needs the `tokenizer` extra.
"""

import asyncio
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from benchmarks import targets
from benchmarks.harness.report import Row
from benchmarks.harness.rounds import Figures, Options, medians
from benchmarks.harness.workloads import (
    require,
)
from rollstitch.chat.conversation import read_conversation
from rollstitch.chat.layouts import Region
from rollstitch.chat.pack import Pack
from rollstitch.chat.render import Renderer
from rollstitch.chat.requests import SPLITS, Rendering
from rollstitch.text.tokenizer import Tokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH = 1024
CHECKED_ROWS = 200
# The peak is read inside the process, because the one that the kernel reports to a parent starts from the parent's.
COMMAND = """
import atexit, pathlib, re
from rollstitch.cli import main
atexit.register(lambda: print(re.findall(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[0]))
main()
"""


def conversations(tokenizer: Tokenizer, count: int, seed: int) -> Iterator[dict[str, Any]]:
    """2 to 6 exchanges; questions of 25 words and answers of 60 on average; 0 to 3 notes of 10 on each answer."""
    random = np.random.default_rng(seed)
    decoded = (tokenizer.decode([index]) for index in sorted(tokenizer.vocabulary().values()))
    whole_words = [word[1:] for word in decoded if word[:1] == " " and word[1:].isalpha()]
    # Some words are compounds that no vocabulary holds, and frequencies follow Zipf's law.
    words = [word + whole_words[-rank] * (rank % 8 == 7) for rank, word in enumerate(whole_words)]
    weights = np.cumsum(1 / np.arange(3, len(words) + 3))

    def drawn() -> Iterator[str]:
        while True:
            yield from map(words.__getitem__, np.searchsorted(weights, random.random(2**16) * weights[-1]).tolist())

    def text(length: int) -> str:
        return " ".join(islice(stream, length)).capitalize() + "."

    stream = drawn()
    systems = [text(20) for _ in range(8)]
    for index in range(count):
        turns = []
        for asked, answered, notes in random.integers([5, 10, 0], [46, 111, 4], (2 + index % 5, 3)).tolist():
            turns.append({"role": "user", "content": text(asked)})
            turns.append({"role": "assistant", "content": text(answered), "thinking": [text(10) for _ in range(notes)]})
        yield {"system": systems[index % 8], "turns": turns, "source_id": f"doc-{index // 2}"}


def cpu_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


async def baseline(tokenizer: Tokenizer, prefixes: list[str]) -> Figures:
    encode = getattr(tokenizer.engine, "encode_batch_fast", tokenizer.engine.encode_batch)
    started, cpu, count = time.perf_counter(), cpu_seconds(resource.RUSAGE_SELF), 0
    for at in range(0, len(prefixes), BATCH):
        count += len(encode(prefixes[at : at + BATCH], add_special_tokens=False))
    figures = {"wall": time.perf_counter() - started, "cpu": cpu_seconds(resource.RUSAGE_SELF) - cpu}
    require(count == len(prefixes), "the baseline skipped prefixes")
    return figures


async def prepare(corpus: Path, tokenizer_file: Path, prefixes: list[str]) -> Figures:
    folder = corpus.with_suffix("")
    command = [sys.executable, "-c", COMMAND, "chat", "prepare", corpus, "-o", folder, "--tokenizer", tokenizer_file]
    started, cpu = time.perf_counter(), cpu_seconds(resource.RUSAGE_CHILDREN)
    output = await asyncio.to_thread(subprocess.check_output, command)
    figures = {"wall": time.perf_counter() - started, "cpu": cpu_seconds(resource.RUSAGE_CHILDREN) - cpu}
    check_pack(folder, prefixes)
    shutil.rmtree(folder)
    return figures | {"megabytes": int(output.split()[-1]) * 1024 / 1e6}


def check_pack(folder: Path, prefixes: list[str]) -> None:
    packs, known = [Pack(folder, split) for split in SPLITS], set(prefixes)
    require(sum(map(len, packs)) == len(prefixes), "the pack lacks examples")
    for pack in packs:
        for index in range(0, len(pack), len(pack) // CHECKED_ROWS + 1):
            (tokens, regions), problem = pack[index].values(), pack.example(index).problem
            ids = pack.tokenizer.engine.encode(problem, add_special_tokens=False).ids
            require(problem in known and tokens[regions == Region.PREFIX].tolist() == ids, f"row {index} is wrong")


async def chat(options: Options) -> AsyncIterator[Row]:
    """`prepare` on 100,000 conversations, which make a pack of 2.5 GB."""
    size, directory = max(options.scaled(100_000), 100), options.new_store()
    tokenizer, renderer = Tokenizer.load(TOKENIZER), Renderer(Rendering())
    (tokenizer_file := directory / "tokenizer.json").write_text(tokenizer.source, "utf-8")
    tenth, prefixes, small_prefixes = size // 10, [], []
    with (directory / "all.jsonl").open("wb") as large, (directory / "tenth.jsonl").open("wb") as small:
        for index, row in enumerate(conversations(tokenizer, size, options.seed)):
            problems = [example.problem for example in renderer.examples(read_conversation(row))]
            for stream, rendered in [(large, prefixes), (small, small_prefixes)][: 1 + (index < tenth)]:
                stream.write(orjson.dumps(row) + b"\n")
                rendered += problems
    sides = {
        "ours": partial(prepare, directory / "all.jsonl", tokenizer_file, prefixes),
        "baseline": partial(baseline, tokenizer, prefixes),
    }
    mine, theirs = (await medians(sides, options.repeats)).values()
    memory, less = (
        mine["megabytes"],
        (await prepare(directory / "tenth.jsonl", tokenizer_file, small_prefixes))["megabytes"],
    )
    times = [f"{side['wall']:.1f} s ({side['cpu']:.1f} s of CPU)" for side in (mine, theirs)]
    name = f"`tokenizers` {version('tokenizers')}: "
    name += f"prepare {size:,} conversations ({len(prefixes):,} examples), against encoding each prefix"
    yield Row(name, *times, mine["wall"] / theirs["wall"], targets.CHAT)
    yield Row(
        "peak memory, against a tenth of the corpus",
        f"{memory:.0f} MB",
        f"{less:.0f} MB",
        memory / less,
        targets.CHAT_MEMORY,
    )
