"""What a backend must do. It holds bytes and knows no lifecycle rule.

A rollout is a head, an append-only log of entries with their payloads, and a public record. Its *epoch* names its log,
and changes whenever the log is cleared. Its *revision* rises with every change. Methods block and are thread-safe; one
that cannot reach the store raises `Unavailable`. A commit or a probe finds out if the store is no longer the one that
was opened, and from then on every read and write raises `StoreReplaced`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from rollstitch.errors import NoRoom, Unavailable
from rollstitch.ledger.log import LogRow

FORMAT_VERSION = 2  # rows of format 1 are valid as they are
REMEMBERED_COMMITS = 512  # for `Store.changed`
NOTICES_AT_ONCE = 1024
ACTIVITY_MINUTES = 24 * 60  # how far back a store keeps its activity, at least


class Key(NamedTuple):
    run: str
    rollout_id: str


def queue_key(run: str) -> Key:
    """Stands for a run's queue among the keys that a commit changed. No rollout has its id."""
    return Key(run, "")


class Seen(Struct, frozen=True):
    """How much of a rollout a reader has. All zero for nothing."""

    epoch: int = 0
    revision: int = 0
    length: int = 0


class Stored(NamedTuple):
    epoch: int
    revision: int
    head: bytes
    length: int
    indexed: int  # how many of its first entries `Store.mentions` covers
    entries: list[bytes]  # after those seen, or all if the epoch differs; empty bytes for one that has vanished


class LogPlaces(NamedTuple):
    key: Key
    epoch: int
    indexes: Sequence[int]


class LogNames(NamedTuple):
    key: Key
    epoch: int
    names: Sequence[str]


class Filing(Struct, frozen=True):
    """A head, and what a scan finds it by."""

    head: bytes
    opened: int  # epoch microseconds
    labels: list[str]  # none holds a newline


class Change(Struct):
    """Applied whole, and only if the rollout is still as it was ``seen``."""

    key: Key
    seen: Seen
    epoch: int  # another than was seen clears the log first; 0 deletes the rollout
    rows: list[LogRow]
    filing: Filing | None = None  # None keeps it; a new epoch always has one
    record: bytes | None = None  # None keeps it; empty removes it
    totals: dict[str, int] = field(default_factory=dict)  # added to the run's counters
    activity: dict[str, int] = field(default_factory=dict)  # added to those of the run and the current minute
    news: Sequence[str] = ()  # the groups that get a `Notice` of it

    @property
    def stamp(self) -> str:
        """No other change of this rollout has it."""
        return f"{self.seen.epoch or self.epoch} {self.seen.revision}"

    @property
    def first_index(self) -> int:
        return self.seen.length if self.epoch == self.seen.epoch else 0


@dataclass(frozen=True, slots=True)
class Scan:
    """A run's rollouts in the order of ``(opened, rollout_id)``."""

    run: str
    limit: int
    labels: Sequence[str] = ()  # all must be present
    since: int = 0
    until: int = 2**62  # exclusive
    after: tuple[int, str] | None = None
    newest_first: bool = False
    with_records: bool = False


class Found(NamedTuple):
    opened: int
    rollout_id: str
    head: bytes
    record: bytes | None


def changed_keys(changes: Sequence[Change]) -> list[Key]:
    return [*(change.key for change in changes), *{queue_key(change.key.run) for change in changes if change.news}]


class Notice(NamedTuple):
    """A rollout has changed in a way that matters to a group. It replaces an earlier one about the same two."""

    rollout_id: str
    group_id: str
    stamp: str


class Card(NamedTuple):
    name: str  # holds no newline
    value: bytes
    place: str | None = None  # in the index, where it ends in a newline and the name


class CardChange(NamedTuple):
    seen: bytes  # the card's value; empty if there was none
    card: Card  # an empty value deletes it


class Queues(Protocol):
    """Each run's queue: notices, which are written with their rollouts, and cards, which change together."""

    def notices(self, run: str) -> tuple[list[Notice], bool]:
        """Some of them, in any order, and whether there are more."""

    def cards(self, run: str, names: Sequence[str]) -> list[bytes]:
        """Empty for each that is not there."""

    def scan(self, run: str, after: str, before: str, limit: int, is_reversed: bool = False) -> list[Card]:
        """The cards whose places lie between the two, in the order of their UTF-8 bytes, or from the other end."""

    def commit(
        self, run: str, changes: Sequence[CardChange], counts: Mapping[str, int], heard: Sequence[Notice] = ()
    ) -> bool:
        """All or nothing, and only if every card is as it was seen. Durable on return.

        It adds ``counts`` to the queue's, and then removes the notices in ``heard`` that no later one has replaced.
        """

    def counts(self, run: str) -> dict[str, int]:
        """Those that are not 0."""

    def runs(self) -> list[str]:
        """Those that have counts."""

    def clear(self, run: str) -> None:
        """Removes its cards and counts."""


class Store(Protocol):
    store_id: str

    @property
    def queues(self) -> Queues: ...

    def read(self, wanted: Mapping[Key, Seen], most: int) -> list[Stored | None]:
        """Each rollout as of one instant; None if it does not exist. If over ``most`` entries are new, none comes."""

    def entries(self, wanted: Sequence[LogPlaces]) -> list[list[bytes] | None]:
        """None for a log whose epoch has passed."""

    def index(self, named: Sequence[tuple[LogNames, int]]) -> None:
        """Names the entries from a place on, unless that is no longer where the log's index ends."""

    def mentions(self, wanted: Sequence[LogNames]) -> list[list[tuple[int, bytes]] | None]:
        """The indexed entries that have these names, with their places. None for a log whose epoch has passed."""

    def payloads(self, wanted: Sequence[LogPlaces]) -> list[list[bytes | None]]:
        """None for each that is not there, as when the epoch has passed."""

    def record(self, key: Key) -> Found | None: ...

    def commit(self, changes: Sequence[Change]) -> list[bool]:
        """Durable on return. False for each change that was stale. If it raises, any may have been applied."""

    def changed(self, since: Sequence[int] | None) -> tuple[Sequence[int], set[Key] | None]:
        """The next ``since``, and the `changed_keys` of every server. None if that is too long ago to say."""

    def tidy(self) -> bool:
        """Frees a little of the logs that were too large to clear at once. True while more is left."""

    def scan(self, scan: Scan) -> list[Found]: ...

    def runs(self) -> dict[str, int]:
        """How many rollouts each run has."""

    def settings(self, run: str) -> dict[str, bytes]: ...

    def configure(self, run: str, settings: Mapping[str, bytes | None]) -> None:
        """Sets these at once, durably, and keeps the others. None removes one."""

    def totals(self, run: str) -> dict[str, int]:
        """The counters that are not 0."""

    def activity(self, run: str, since_minute: int) -> dict[tuple[int, str], int]:
        """The counters that are not 0, by epoch minute and name."""

    def size(self) -> int:
        """Bytes."""

    def probe(self) -> None:
        """Raises unless a write would succeed."""

    def close(self) -> None: ...


class StoreFull(NoRoom):
    def __init__(self) -> None:
        super().__init__("store_full", "the store has no room; free some, then send this again")


class StoreReplaced(Unavailable):
    def __init__(self, how: str) -> None:
        super().__init__(
            "store_replaced",
            f"{how}, so acknowledged records may be gone; restart this server, "
            "and run the rollouts that were open again as new attempts",
        )


class UnusableStore(Exception):
    """The store cannot be served as it is. The message says what to change."""


def joined_labels(labels: Sequence[str]) -> str:
    """A rollout has a label exactly when its labels, joined, hold that one, joined."""
    return "\n".join(["", *labels, ""])


def check_format(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise UnusableStore(
            f"the store at {where} has format {version}, but this rollstitch reads up to format {FORMAT_VERSION}; "
            "upgrade rollstitch"
        )
