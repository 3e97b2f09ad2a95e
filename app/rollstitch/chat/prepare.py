"""Turns a corpus into a pack: a folder with a train and a validation file, and all that is needed to read them."""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from rollstitch.chat import folder as files
from rollstitch.chat.conversation import Conversation
from rollstitch.chat.corpus import Corpus
from rollstitch.chat.layouts import PAD, Adaptive, Plain, Region, control_tokens, size_token
from rollstitch.chat.render import Renderer
from rollstitch.chat.requests import SPLITS, Preparation, Split
from rollstitch.chat.tokens import ExampleEncoder
from rollstitch.errors import Invalid
from rollstitch.text.tokenizer import TextEncoder, Tokenizer
from rollstitch.wire import encoding

Progress = Callable[[int, int], object]  # conversations written, and how many there are to write
LaidOut = tuple[Split, bytes | str, bool]  # an example's side; its bytes, or why it was dropped; whether it has steps
_WRITE_BUFFER = 2**20
# `datasets` guesses types from a file's first rows, and fails if those have no step or no reference.
_CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: train.jsonl}
  - {split: validation, path: validation.jsonl}
dataset_info:
  features:
  - {name: problem, dtype: string}
  - {name: steps, list: string}
  - {name: answer, dtype: string}
  - {name: expected_answer, dtype: string}
---
Chat examples from `rollstitch chat prepare`. `metadata.json` has the settings and the report.
"""


@dataclass
class Report:
    conversations: int  # read
    without_examples: int  # of those, with no assistant turn to teach
    capped: int  # of those, left out by a cap
    documents: dict[Split, int]
    examples: dict[Split, int]  # written
    dropped: dict[str, int]  # examples, by cause
    dropped_share: float  # of the kept conversations' examples
    no_thinking_share: float  # of those written
    blocks: dict[int, int]  # by size


def prepare(
    conversations: Iterable[Conversation],
    folder: Path | str,
    preparation: Preparation | None = None,
    tokenizer: Tokenizer | None = None,
    progress: Progress = lambda done, total: None,
) -> Report:
    preparation = preparation or Preparation()
    maker = _Lines(preparation) if preparation.layout == "jsonl" else _TokenRows(preparation, tokenizer)
    with files.new_pack(Path(folder), preparation.layout) as fresh, tempfile.TemporaryFile(dir=fresh) as spool:
        corpus = Corpus(conversations, preparation, spool)
        paths = {split: fresh / files.split_file(split, preparation.layout) for split in SPLITS}
        report = _write(maker.rows(_followed(corpus, progress)), paths, corpus)
        report.blocks = dict(sorted(maker.blocks.items()))
        metadata = {"format": files.FORMAT, **dict(preparation), **maker.finish(fresh), "report": report}
        (fresh / files.METADATA).write_bytes(
            orjson.dumps(metadata, option=orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE)
        )
    return report


Batches = Iterator[tuple[list[Conversation], list[Split]]]


def _followed(corpus: Corpus, progress: Progress) -> Batches:
    done = 0
    for batch in corpus.batches():
        yield batch
        done += len(batch[0])
        progress(done, corpus.kept)


def _write(rows: Iterable[LaidOut], paths: dict[Split, Path], corpus: Corpus) -> Report:
    written, thinking = dict.fromkeys(SPLITS, 0), 0
    dropped: Counter[str] = Counter()
    with ExitStack() as opened:
        streams = {split: opened.enter_context(path.open("wb", _WRITE_BUFFER)) for split, path in paths.items()}
        for split, row, has_steps in rows:
            if isinstance(row, str):
                dropped[row] += 1
            else:
                streams[split].write(row)
                written[split] += 1
                thinking += has_steps
    for split, count in written.items():
        if not count:
            causes = ", ".join(f"{number} {cause}" for cause, number in dropped.most_common())
            detail = f"{split} would be empty, as all its examples were dropped (in all: {causes})"
            raise Invalid("empty_split", f"{detail}; raise seq_len, sizes, max_slots or validation_fraction")
    total = sum(written.values())
    return Report(
        conversations=corpus.read,
        without_examples=corpus.without_examples,
        capped=corpus.capped,
        documents=corpus.documents,
        examples=written,
        dropped=dict(sorted(dropped.items())),
        dropped_share=dropped.total() / (total + dropped.total()),
        no_thinking_share=(total - thinking) / total,
        blocks={},
    )


class _Lines:
    def __init__(self, preparation: Preparation) -> None:
        self.blocks: Counter[int] = Counter()
        self._renderer = Renderer(preparation)

    def rows(self, batches: Batches) -> Iterator[LaidOut]:
        for conversations, splits in batches:
            for conversation, split in zip(conversations, splits, strict=True):
                for example in self._renderer.examples(conversation):
                    yield split, encoding.dumps(example, encoding.NDJSON), bool(example.steps)

    def finish(self, folder: Path) -> dict[str, Any]:
        (folder / files.CARD).write_text(_CARD)
        return {}


class _TokenRows:
    def __init__(self, preparation: Preparation, tokenizer: Tokenizer | None) -> None:
        if tokenizer is None:
            detail = f"the {preparation.layout} layout holds token ids; name a tokenizer, or use the jsonl layout"
            raise Invalid("tokenizer_needed", detail)
        self._preparation, self._controls = preparation, control_tokens(preparation)
        self._encoder = TextEncoder(tokenizer, self._controls)
        self._examples = ExampleEncoder(self._encoder, preparation, preparation.seq_len)
        self._layout = (Adaptive if preparation.layout == "adaptive" else Plain)(self._encoder, preparation)
        self.blocks = self._layout.blocks

    def rows(self, batches: Batches) -> Iterator[LaidOut]:
        # The tokenizer works on the next batch while this one is laid out.
        with ThreadPoolExecutor(1) as tokenizing:
            ready: Iterator[LaidOut] = iter(())
            for conversations, splits in batches:
                plan = self._examples.plan(conversations)
                encoding = tokenizing.submit(self._encoder.encode, plan.texts)
                yield from ready
                ready = self._laid_out(self._examples.examples(plan, encoding.result()), splits)
            yield from ready

    def _laid_out(self, encoded: Iterable[Iterable[Any]], splits: list[Split]) -> Iterator[LaidOut]:
        row = self._layout.row
        for examples, split in zip(encoded, splits, strict=True):
            for example in examples:
                yield (split, example, False) if isinstance(example, str) else (split, row(*example), bool(example[1]))

    def finish(self, folder: Path) -> dict[str, Any]:
        encoder = self._encoder
        (folder / files.TOKENIZER).write_bytes(encoder.saved)
        metadata = {
            "token_dtype": encoder.dtype.name,
            "vocab_size": encoder.vocab_size,
            "tokenizer_digest": encoder.digest,
            "added_tokens": encoder.added,
            "control_token_ids": encoder.control_ids,
            "pad_token_id": encoder.control_ids[PAD],
        }
        if self._preparation.layout == "adaptive":
            metadata["size_token_ids"] = {
                size: encoder.control_ids[size_token(size)] for size in self._preparation.sizes
            }
            metadata["regions"] = {region.name.lower(): region.value for region in Region}
        return metadata
