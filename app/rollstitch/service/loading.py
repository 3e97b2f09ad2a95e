"""Brings rollouts up to date with the store: no further than their operations need, and a little at a time.

A long log is replayed only to be read. To add to one, a window recalls a few entries through the store's index of
names. That index is written here, when a window first needs it, so a rollout that stays in memory never pays for it.
"""

from collections.abc import Collection, Iterator, Mapping

from rollstitch.ledger.ledger import Ledger
from rollstitch.ledger.log import read_entry
from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import LogNames, LogPlaces, Store

# The call ids whose entries an operation must see. None is the whole log, and no ids is the head alone.
Need = Collection[str] | None
_FEW_ENTRIES = 32  # replaying these is as quick as avoiding it
_ENTRIES_A_ROLLOUT, _ENTRIES_A_ROUND = 256, 1024


def load(store: Store, needs: Mapping[Rollout, Need]) -> set[Rollout]:
    """Returns those that are not ready yet. Asking again goes on from here."""
    found = store.read({rollout.key: rollout.replayed for rollout in needs}, _FEW_ENTRIES)
    behind: dict[Rollout, int] = {}  # with where to read from
    to_index = set()
    for (rollout, need), stored in zip(needs.items(), found, strict=True):
        rollout.refresh(stored)
        if need is None and rollout.ledger.start:
            rollout.use(Ledger())
        if rollout.ledger.length == rollout.seen.length or (need is not None and not need):
            continue
        if need is None:
            behind[rollout] = rollout.ledger.length
        elif rollout.seen.length - rollout.indexed > _FEW_ENTRIES:
            behind[rollout] = rollout.indexed
            to_index.add(rollout)
        else:
            rollout.use(Ledger(start=rollout.indexed))
            behind[rollout] = rollout.indexed
    if behind:
        _catch_up(store, behind, to_index)
    unready = {rollout for rollout in behind if rollout.ledger.length < rollout.seen.length}
    windows = {rollout: need for rollout, need in needs.items() if need and rollout.ledger.start}
    return unready | _recall(store, windows) if windows else unready


def _catch_up(store: Store, behind: dict[Rollout, int], to_index: set[Rollout]) -> None:
    wanted, named = dict(_slices(behind)), []
    for (rollout, places), entries in zip(wanted.items(), store.entries(list(wanted.values())), strict=True):
        if entries and rollout in to_index:
            named.append((LogNames(rollout.key, rollout.epoch, [read_entry(e).id for e in entries]), places.indexes[0]))
        elif entries:
            rollout.ledger.replay(entries)
    if named:
        store.index(named)


def _slices(behind: dict[Rollout, int]) -> Iterator[tuple[Rollout, LogPlaces]]:
    room = _ENTRIES_A_ROUND
    for rollout, start in behind.items():
        if indexes := range(start, rollout.seen.length)[: min(room, _ENTRIES_A_ROLLOUT)]:
            room -= len(indexes)
            yield rollout, LogPlaces(rollout.key, rollout.epoch, indexes)


def _recall(store: Store, windows: Mapping[Rollout, Collection[str]]) -> set[Rollout]:
    """Returns those whose log has been replaced meanwhile."""
    wanted = {
        rollout: LogNames(rollout.key, rollout.epoch, names)
        for rollout, need in windows.items()
        if (names := list(set(need) - rollout.ledger.recalled))
    }
    replaced = set()
    for (rollout, asked), entries in zip(wanted.items(), store.mentions(list(wanted.values())), strict=True):
        if entries is None:
            replaced.add(rollout)
        else:
            rollout.ledger.recall(asked.names, entries)
    return replaced
