"""Cuts a byte stream into records as it arrives. One that cannot be decoded never costs the ones beside it."""

import codecs
import re
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import msgpack

from rollstitch.wire.encoding import JSON, MSGPACK, NDJSON
from rollstitch.wire.parsing import (
    MSGPACK_LISTS,
    Unreadable,
    oversized,
    parse_json,
    parse_msgpack,
    salvage_json,
    salvage_msgpack,
)

LARGEST_RECORD = 2**31 - 1
_BLANK_LINES = re.compile(rb"\n\s*\n")
Frame = bytearray | Unreadable


class Framer(ABC):
    media_type: str

    def __init__(self, largest_record: int = LARGEST_RECORD) -> None:
        self._largest = largest_record
        self._pending = bytearray()  # from the start of the first unfinished record
        self.is_broken = False  # nothing more can be read

    @property
    def held_bytes(self) -> int:
        return len(self._pending)

    @abstractmethod
    def cut(self, data: bytes, last: bool = False) -> list[Frame]:
        """The bytes of each record that ``data`` completes; ``last`` marks the end of the stream."""

    def feed(self, data: bytes, last: bool = False) -> list[Any]:
        """The same, parsed."""
        return [value for frame in self.cut(data, last) for value in records_in(frame, self.media_type)]

    def _take_pending(self) -> bytearray:
        frame, self._pending = self._pending, bytearray()
        return frame

    def _too_large(self, opening: object) -> Unreadable:
        cure = "send arrays as msgpack and prompts as deltas (--max-record-mb)"
        return oversized(f"it is larger than {self._largest} bytes; {cure}", opening)


def framer_for(media_type: str, largest_record: int = LARGEST_RECORD) -> Framer:
    if media_type == JSON:
        return DocumentFramer(largest_record)
    return MsgpackFramer(largest_record) if media_type == MSGPACK else LineFramer(largest_record)


def records_in(frame: Frame, media_type: str) -> list[Any]:
    if isinstance(frame, Unreadable):
        return [frame]
    value = parse_msgpack(frame) if media_type == MSGPACK else parse_json(frame)
    if media_type == JSON and isinstance(value, Unreadable):
        return [replace(value, detail=f"{value.detail} (JSON Lines need Content-Type: {NDJSON})")]
    return value if media_type == JSON and isinstance(value, list) else [value]


class LineFramer(Framer):
    """JSON Lines as people save them: any line ending, blank lines, a BOM, no final newline."""

    media_type = NDJSON
    _is_skipping = False  # inside a line that was already refused for its size

    def cut(self, data: bytes, last: bool = False) -> list[Frame]:
        frames: list[Frame] = []
        # Blank lines go in one pass, because a few bytes of gzip can hold millions.
        data = _BLANK_LINES.sub(b"\n", data.replace(b"\r", b"\n"))
        for piece in [*data.splitlines(keepends=True), *([b"\n"] if last else [])]:
            is_whole = piece.endswith(b"\n")
            if self._is_skipping:
                self._is_skipping = not is_whole
                continue
            self._pending += piece
            if len(self._pending) > self._largest:
                frames.append(self._too_large(salvage_json(self._take_pending()[:4096])))
                self._is_skipping = not is_whole
            elif is_whole and (line := self._take_pending().strip()) and line != codecs.BOM_UTF8:
                frames.append(line)
        return frames


class DocumentFramer(Framer):
    """One JSON record, or a list of them. It can only be read once it is whole."""

    media_type = JSON

    def cut(self, data: bytes, last: bool = False) -> list[Frame]:
        if self.is_broken:
            return []
        self._pending += data
        if len(self._pending) > self._largest:
            self.is_broken = True
            return [self._too_large(salvage_json(self._take_pending()[:4096]))]
        return [self._take_pending()] if last else []


class MsgpackFramer(Framer):
    """Concatenated maps, or one list of them."""

    media_type = MSGPACK

    def __init__(self, largest_record: int = LARGEST_RECORD) -> None:
        super().__init__(largest_record)
        self._unpacker: msgpack.Unpacker
        self._pending_at = 0  # the unfinished record's place in what the unpacker was fed
        self._has_begun = False
        self._still_listed = 0  # records that the list's header has promised

    def cut(self, data: bytes, last: bool = False) -> list[Frame]:
        if self.is_broken:
            return []
        if not self._pending:  # an unpacker never shrinks its buffer
            self._unpacker, self._pending_at = msgpack.Unpacker(max_buffer_size=0, read_size=len(data) + 1), 0
        self._unpacker.feed(data)
        self._pending += data
        frames: list[Frame] = []
        try:
            self._cut_whole_ones(frames)
        except msgpack.OutOfData:
            pass
        except (ValueError, msgpack.UnpackException):
            return self._give_up(frames, "not valid msgpack, so nothing after it could be read; resend from here")
        if len(self._pending) > self._largest:
            self.is_broken = True
            refusal = self._too_large(salvage_msgpack(self._pending))
            return [*frames, replace(refusal, detail=f"{refusal.detail}. Nothing after it was read")]
        if last and (self._pending or self._still_listed > 0):
            return self._give_up(frames, "the msgpack stream ends inside it; resend it whole")
        return frames

    def _cut_whole_ones(self, frames: list[Frame]) -> None:
        if not self._has_begun and self._pending and self._pending[0] in MSGPACK_LISTS:
            self._still_listed = self._unpacker.read_array_header()
            self._take_what_was_read()
        while self._pending:
            # Skipping finds the end without building anything, so a bad string or key spoils one record only.
            self._unpacker.skip()
            frame = self._take_what_was_read()
            frames.append(self._too_large(salvage_msgpack(frame)) if len(frame) > self._largest else frame)
            self._still_listed -= 1

    def _take_what_was_read(self) -> bytearray:
        size = self._unpacker.tell() - self._pending_at
        self._pending_at, self._has_begun = self._pending_at + size, True
        if size < len(self._pending) - size:
            frame = self._pending[:size]
            del self._pending[:size]
        else:  # the smaller part is the one to copy
            frame, self._pending = self._pending, self._pending[size:]
            del frame[size:]
        return frame

    def _give_up(self, frames: list[Frame], detail: str) -> list[Frame]:
        self.is_broken = True
        return [*frames, Unreadable(detail, salvage_msgpack(self._pending))]
