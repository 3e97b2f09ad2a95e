"""Reads one split of a token pack, memory-mapped. It checks that the files belong together."""

from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rollstitch.chat import folder as files
from rollstitch.chat.layouts import NOTE_END, NOTE_START, Region, row_dtype
from rollstitch.chat.requests import SPLITS, Example, Split
from rollstitch.errors import Invalid, shown
from rollstitch.text.tokenizer import Tokenizer, digest_of
from rollstitch.wire.arrays import Array


class Pack:
    """A sequence of rows, which a PyTorch ``DataLoader`` takes as it stands."""

    def __init__(self, folder: Path | str, split: Split = "train") -> None:
        self.folder, self.split = Path(folder), split
        if split not in SPLITS:
            raise Invalid("invalid_request", f"split is {shown(split)}; use train or validation")
        if (metadata := files.metadata_of(self.folder)) is None:
            raise Invalid(
                "invalid_pack", f"{folder} has no {files.METADATA} of a pack; name a folder that prepare wrote"
            )
        if metadata["layout"] == "jsonl":
            raise Invalid("invalid_pack", f"{folder} holds JSON Lines; read it with datasets.load_dataset")
        self.metadata = metadata
        dtype = row_dtype(metadata["layout"], metadata["token_dtype"], metadata["seq_len"])
        path = self.folder / files.split_file(split, metadata["layout"])
        if (size := path.stat().st_size) != (due := metadata["report"]["examples"][split] * dtype.itemsize):
            raise Invalid("invalid_pack", f"{path} has {size} bytes, not {due}; copy or prepare the pack again")
        if digest_of((self.folder / files.TOKENIZER).read_bytes()) != metadata["tokenizer_digest"]:
            detail = f"{self.folder / files.TOKENIZER} is not the one that made the pack; copy or prepare it again"
            raise Invalid("invalid_pack", detail)
        self.rows: Array = np.memmap(path, dtype, "r")

    def __reduce__(self) -> tuple[Any, ...]:
        return Pack, (self.folder, self.split)  # a loader's worker maps the file itself, and is sent no copy

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Array]:
        """The row's two arrays as int64, which embeddings and losses take."""
        return {name: np.array(self.rows[name][index], np.int64) for name in self.rows.dtype.names or ()}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(str(self.folder))

    def example(self, index: int) -> Example:
        """The row as text again. A row holds no ``expected_answer``."""
        parts = _adaptive_parts if self.metadata["layout"] == "adaptive" else self._plain_parts
        problem, *steps, answer = (self.tokenizer.decode(ids.tolist()) for ids in parts(*self[index].values()))
        return Example(problem, steps, answer, None)

    def _plain_parts(self, tokens: Array, mask: Array) -> list[Array]:
        trained, ids = tokens[mask == 1], self.metadata["control_token_ids"]
        starts, ends = (np.flatnonzero(trained == ids[name]) for name in (NOTE_START, NOTE_END))
        steps = [trained[start + 1 : end] for start, end in zip(starts, ends, strict=True)]
        return [tokens[: mask.argmax()], *steps, trained[ends[-1] + 1 if steps else 0 :]]


def _adaptive_parts(tokens: Array, regions: Array) -> list[Array]:
    bounds = pairwise([*np.flatnonzero(regions == Region.CONTROL), len(tokens)])
    steps = [tokens[start:end][regions[start:end] == Region.THINKING] for start, end in bounds]
    return [tokens[regions == Region.PREFIX], *steps, tokens[regions == Region.ANSWER]]
