"""Brings rollouts up to date with the store: no further than their operations need, and a little at a time.

A long log is replayed only to be read whole. Otherwise a window holds its end, and recalls a few earlier entries
through the store's index of names. That index is written here, when a window first needs it, so a rollout that stays
in memory never pays for it.
"""

from collections.abc import Iterator, Mapping

from rollstitch.ledger.ledger import NO_LOG, Ledger, Need
from rollstitch.ledger.log import read_entry
from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import LogNames, LogPlaces, Store, StoreFull

_FEW_ENTRIES = 8  # replaying these is as quick as avoiding it
_ENTRIES_A_ROLLOUT, _ENTRIES_A_ROUND = 256, 1024


def load(store: Store, needs: Mapping[Rollout, Need]) -> set[Rollout]:
    """Returns those that are not ready yet. Asking again goes on from here."""
    found = store.read({rollout.key: rollout.replayed for rollout in needs}, _FEW_ENTRIES)
    behind: dict[Rollout, int] = {}  # with where to read from
    to_index = set()
    for (rollout, need), stored in zip(needs.items(), found, strict=True):
        rollout.refresh(stored)
        if rollout.ledger.start > need.since:
            rollout.use(Ledger(start=need.since))
        if rollout.ledger.length == rollout.seen.length or need == NO_LOG:
            continue
        if rollout.can_index and need.since > rollout.indexed and rollout.seen.length - rollout.indexed > _FEW_ENTRIES:
            behind[rollout] = rollout.indexed
            to_index.add(rollout)
            continue
        if rollout.ledger.length < (start := min(need.since, rollout.indexed)):
            rollout.use(Ledger(start))
        behind[rollout] = rollout.ledger.length
    if behind:
        # Windows first, so that no push waits for the logs that a batch is reading.
        _catch_up(store, dict(sorted(behind.items(), key=lambda item: not needs[item[0]].since)), to_index)
    unready = {rollout for rollout in behind if rollout.ledger.length < rollout.seen.length}
    if windows := {rollout: need.names for rollout, need in needs.items() if need.names and rollout.ledger.start}:
        unready |= _recall(store, windows)
    return unready


def _catch_up(store: Store, behind: dict[Rollout, int], to_index: set[Rollout]) -> None:
    wanted, named = dict(_slices(behind)), []
    for (rollout, places), entries in zip(wanted.items(), store.entries(list(wanted.values())), strict=True):
        if entries and rollout in to_index:
            named.append((LogNames(rollout.key, rollout.epoch, [read_entry(e).id for e in entries]), places.indexes[0]))
        elif entries:
            rollout.ledger.replay(entries)
    try:
        if named:
            store.index(named)
    except StoreFull:  # it must still answer reads, and those that free its room
        for rollout in to_index:
            rollout.can_index = False


def _slices(behind: dict[Rollout, int]) -> Iterator[tuple[Rollout, LogPlaces]]:
    room = _ENTRIES_A_ROUND
    for rollout, start in behind.items():
        if indexes := range(start, rollout.seen.length)[: min(room, _ENTRIES_A_ROLLOUT)]:
            room -= len(indexes)
            yield rollout, LogPlaces(rollout.key, rollout.epoch, indexes)


def _recall(store: Store, windows: Mapping[Rollout, tuple[str, ...]]) -> set[Rollout]:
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
