"""Splits a stream of server-sent events, however its bytes were cut on the way."""

DONE = b"[DONE]"


class EventSplitter:
    """Gives the data of each event. Comments, and fields other than ``data``, are skipped."""

    def __init__(self) -> None:
        self._unfinished: list[bytes] = []  # the pieces of a line whose end has not come
        self._data: list[bytes] = []  # the lines of the event under way
        self._after_return = False

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of the events that ``piece`` completes, `DONE` included."""
        if not piece:
            return []
        # Events of one line each, which is what engines send, need no look at each line.
        is_between_events = not (self._unfinished or self._data or self._after_return)
        if is_between_events and piece[:6] == b"data: " and piece[-2:] == b"\n\n" and b"\r" not in piece:
            whole = piece[6:-2].split(b"\n\ndata: ")
            if piece.count(b"\n") == 2 * len(whole) and all(whole):
                return whole
        is_rest_of_line_end = self._after_return and piece.startswith(b"\n")
        self._after_return = piece.endswith(b"\r")
        if is_rest_of_line_end:
            piece = piece[1:]
        if b"\r" in piece:
            piece = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = piece.split(b"\n")
        if lines and self._unfinished:
            lines[0] = b"".join([*self._unfinished, lines[0]])
            self._unfinished = []
        if rest:
            self._unfinished.append(rest)
        events = []
        for line in lines:
            if line.startswith(b"data:"):
                self._data.append(line[6:] if line.startswith(b"data: ") else line[5:])
            elif not line:
                if data := b"\n".join(self._data):
                    events.append(data)
                self._data = []
        return events

    def close(self) -> list[bytes]:
        """The last event, if no blank line followed it. It may be cut short."""
        return self.feed(b"\n\n\n")
