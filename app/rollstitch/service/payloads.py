"""Reads calls' payloads from the store. It blocks, so it runs in workers."""

from collections.abc import Sequence
from itertools import islice

from rollstitch.errors import Gone
from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import Call
from rollstitch.store.protocol import Key, LogPlaces, Seen, Store

_FEW_CALLS = 16


class PayloadReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._ahead: dict[Key, dict[int, bytes | None]] = {}

    def read_ahead(self, logs: Sequence[tuple[Key, int, Ledger]]) -> None:
        """Reads those of small rollouts together, since a trip to the store costs more than they do."""
        wanted = []
        for key, epoch, ledger in logs:
            if len(ledger.calls) <= _FEW_CALLS:
                unread = [call for call in ledger.calls.values() if not (call.payload or call.carried or call.pieces)]
                if unread:
                    wanted.append(LogPlaces(key, epoch, [call.index for call in unread]))
        if not wanted:
            return
        for places, found in zip(wanted, self._store.payloads(wanted), strict=True):
            self._ahead[places.key] = dict(zip(places.indexes, found, strict=True))

    def read(self, key: Key, epoch: int, calls: list[Call]) -> list[bytes]:
        """One that has vanished is empty, and then fails its checksum."""
        indexes, ahead = [index for call in calls for index in call.pieces or [call.index]], self._ahead.pop(key, {})
        if ahead.keys() >= set(indexes):
            found = [ahead[index] for index in indexes]
        else:
            (found,) = self._store.payloads([LogPlaces(key, epoch, indexes)])
        if None in found:
            (current,) = self._store.read({key: Seen()}, 0)
            if current is None or current.epoch != epoch:
                raise Gone("rollout_retired", f"rollout {key.rollout_id} was retired or discarded while it was read")
        pieces = (piece or b"" for piece in found)
        return [b"".join(islice(pieces, len(call.pieces))) if call.pieces else next(pieces) for call in calls]
