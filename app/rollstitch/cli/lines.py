"""Reads JSON Lines from a file or a pipe, plain or gzip, one line at a time and each with the place it came from."""

import gzip
import io
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from rollstitch.cli.terminal import fail
from rollstitch.wire.framing import LineFramer
from rollstitch.wire.parsing import Unreadable, parse_json

STDIN = Path("-")
_GZIP_FIRST_BYTE = b"\x1f"  # JSON never starts with it
_OPENS_A_DOCUMENT = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:\[\s*\{?|\{)\s*")
_NOT_JSON_LINES = "this is an indented JSON document; write one record a line, as `jq -c '.[]'` does for a list"

Value = tuple[str, Any, int]  # file:line; what it holds, or `Unreadable`; its bytes


@dataclass(frozen=True, slots=True)
class Lines:
    name: str
    open_stream: Callable[[], IO[bytes] | gzip.GzipFile]
    size: int | None  # bytes of text; unknown for a pipe

    @property
    def values(self) -> Iterator[Value]:
        return self.read(takes_document=False)

    def read(self, takes_document: bool) -> Iterator[Value]:
        """With ``takes_document``, a file that is one indented JSON document is read whole, as one value."""
        framer = LineFramer()
        # Latin-1 leaves the bytes as they are: the wrapper only numbers lines, whatever ends them.
        with io.TextIOWrapper(self.open_stream(), encoding="latin-1", newline="") as text:
            for number, line in enumerate(text, start=1):
                data = line.encode("latin-1")
                if number == 1 and _OPENS_A_DOCUMENT.fullmatch(data):
                    if takes_document:
                        data += text.read().encode("latin-1")
                        yield self.name, parse_json(data), len(data)
                    else:  # every line would be rejected, and none of them would name the cause
                        yield f"{self.name}:1", Unreadable(_NOT_JSON_LINES), 0
                    return
                for value in framer.feed(data, last=True):
                    yield f"{self.name}:{number}", value, len(data)


def open_lines(path: Path, cleanup: ExitStack) -> Lines:
    """A missing or damaged file is reported here, before any line is read."""
    if path == STDIN:
        return _pipe("<stdin>", cast(io.BufferedReader, sys.stdin.buffer), cleanup)
    return file_lines(path) if path.is_file() else _pipe(str(path), cleanup.enter_context(path.open("rb")), cleanup)


def file_lines(path: Path) -> Lines:
    with path.open("rb") as stream:
        if stream.read(1) != _GZIP_FIRST_BYTE:
            return Lines(str(path), lambda: path.open("rb"), path.stat().st_size)
    return _gzipped(str(path), path)


def total_size(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else sum(filter(None, sizes))


def progress_bar() -> Progress:
    """Counts bytes, on stderr and only if that is a terminal."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _pipe(name: str, stream: io.BufferedReader, cleanup: ExitStack) -> Lines:
    if not stream.peek(1).startswith(_GZIP_FIRST_BYTE):
        return Lines(name, lambda: stream, None)
    copy = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "input.gz"
    with copy.open("wb") as target:
        shutil.copyfileobj(stream, target)
    return _gzipped(name, copy)


def _gzipped(name: str, path: Path) -> Lines:
    # The checksum comes last, and a flipped bit before it can decode to other, valid, token ids.
    try:
        with gzip.open(path) as stream:
            size = stream.seek(0, io.SEEK_END)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        fail(f"{name} is a damaged gzip file ({error}), so no file was read; copy or compress it again")
    return Lines(name, lambda: gzip.open(path), size)
