"""What the chat commands read, and what they say of it. The first bad line ends a command."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rollstitch.chat.conversation import Conversation, read_at
from rollstitch.chat.prepare import Report
from rollstitch.chat.requests import RolloutReport
from rollstitch.cli.lines import STDIN, open_lines, progress_bar, total_size
from rollstitch.cli.terminal import fail
from rollstitch.wire.parsing import Unreadable

_BYTES_A_REDRAW = 2**18
_TOO_LARGE = "too large to read at once; write one conversation a line, as `jq -c '.[]'` does for a list"


class ConversationFiles:
    """The conversations in some files, with a progress bar."""

    def __init__(self, paths: list[Path], cleanup: ExitStack) -> None:
        if len({path.resolve() for path in paths}) < len(paths):
            fail("a file is named twice, so its examples would be too; name each once")
        self._files = [(_stem(path), open_lines(path, cleanup)) for path in paths]
        self._bar = cleanup.enter_context(progress_bar())
        self._task = self._bar.add_task("Reading", total=total_size([lines.size for _, lines in self._files]))
        self._read = 0

    def __iter__(self) -> Iterator[Conversation]:
        shown = 0
        for source, lines in self._files:
            for place, value, size in lines.read(takes_document=True):
                if isinstance(value, Unreadable):
                    fail(f"{place}: {_TOO_LARGE if value.code == 'record_too_large' else value.detail}")
                if isinstance(value, list) and value:  # as ShareGPT files usually are
                    yield from (read_at(f"{place}[{index}]", row, source) for index, row in enumerate(value))
                else:
                    yield read_at(place, value, source)
                self._read += size
                if self._read - shown >= _BYTES_A_REDRAW:
                    self._bar.update(self._task, completed=(shown := self._read))
        if not self._read:
            fail("the input holds no conversation; give JSON Lines with one on each line")

    def show_writing(self, done: int, total: int) -> None:
        if self._bar.tasks[0].description == "Reading":
            self._bar.reset(self._task, total=self._read, description="Writing")
        self._bar.update(self._task, completed=self._read * done // total)


def _stem(path: Path) -> str:
    return "stdin" if path == STDIN else Path(path.name.removesuffix(".gz")).stem


def pack_summary(report: Report) -> str:
    return _table(
        {
            "conversations": f"{report.conversations:,} read, {report.capped:,} capped, "
            f"{report.without_examples:,} without an example",
            "documents": _counts(report.documents),
            "examples": _counts(report.examples),
            "dropped": f"{report.dropped_share:.1%}" + (f": {_counts(report.dropped)}" if report.dropped else ""),
            "no thinking": f"{report.no_thinking_share:.1%}",
            "blocks": _counts({f"of {size}": count for size, count in report.blocks.items()}),
        }
    )


def rollout_summary(report: RolloutReport) -> str:
    return _table(
        {
            "rollouts": f"{report.used:,} used of {report.rollouts:,}",
            "left out": _counts(report.left_out),
            "tasks": _counts(report.tasks),
            "examples": _counts(report.examples),
        }
    )


def _counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def _table(rows: Mapping[str, str]) -> str:
    return "\n".join(f"{name:<15}{value}" for name, value in rows.items())
