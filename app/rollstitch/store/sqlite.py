"""The embedded store: one SQLite file in WAL mode. A batch of changes is one transaction and one sync."""

import sqlite3
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from queue import Empty, SimpleQueue

from rollstitch.records.errors import Unavailable
from rollstitch.store.protocol import (
    ACTIVITY_MINUTES,
    FORMAT_VERSION,
    Change,
    Found,
    Key,
    LogPlaces,
    Scan,
    Seen,
    Stored,
    StoreFull,
    UnusableStore,
    check_format,
    joined_labels,
)

FILE_NAME = "rollstitch.sqlite3"
_SCHEMA = (
    "CREATE TABLE meta (name TEXT PRIMARY KEY, value)",
    """CREATE TABLE rollouts (
        epoch INTEGER PRIMARY KEY, run TEXT NOT NULL, rollout_id TEXT NOT NULL, revision INTEGER NOT NULL,
        length INTEGER NOT NULL, opened INTEGER NOT NULL, labels TEXT NOT NULL, head BLOB NOT NULL,
        UNIQUE (run, rollout_id))""",
    "CREATE INDEX rollouts_by_time ON rollouts (run, opened)",
    # Rows are appended in arrival order, which keeps pages full. An entry precedes its payload, so it reads alone.
    """CREATE TABLE log (
        epoch INTEGER NOT NULL, position INTEGER NOT NULL, entry BLOB NOT NULL, payload BLOB,
        UNIQUE (epoch, position))""",
    "CREATE TABLE records (epoch INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    # Minute 0 holds the totals.
    """CREATE TABLE counters (
        minute INTEGER, run TEXT, name TEXT, amount INTEGER NOT NULL, PRIMARY KEY (minute, run, name)) WITHOUT ROWID""",
)
_FOUND = "SELECT opened, rollout_id, head, {record} FROM rollouts WHERE run = ?"
_RECORD = "(SELECT record FROM records WHERE records.epoch = rollouts.epoch)"
_BUSY_SECONDS = 30
# A quota or a limit on file size shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class SqliteStore:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._lock = threading.Lock()
        self._pruned_in = 0
        self._readers: SimpleQueue[sqlite3.Connection] = SimpleQueue()
        try:
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._writer = self._connect()
            self.store_id = self._prepare()
        except (OSError, sqlite3.Error) as error:
            raise UnusableStore(f"cannot open the store at {directory} ({error}); name a writable folder") from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA fullfsync = ON")  # on macOS a plain fsync stops at the drive's cache
        return connection

    def _prepare(self) -> str:
        db = self._writer
        check_format(db.execute("PRAGMA user_version").fetchone()[0], str(self._path))
        db.execute("PRAGMA page_size = 8192")
        _switch_to_wal(db)
        db.execute("PRAGMA wal_autocheckpoint = 4096")
        db.execute("PRAGMA journal_size_limit = 67108864")
        db.execute("PRAGMA cache_size = -32768")
        db.execute("PRAGMA secure_delete = OFF")  # some builds overwrite freed pages, which doubles a retire's writes
        with db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("PRAGMA user_version").fetchone()[0]:
                for statement in _SCHEMA:
                    db.execute(statement)
                db.execute("INSERT INTO meta VALUES ('store_id', ?), ('probes', 0)", [uuid.uuid4().hex])
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        return str(db.execute("SELECT value FROM meta WHERE name = 'store_id'").fetchone()[0])

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._writer as db:
                db.execute(begin)
                yield db
        except sqlite3.Error as error:
            raise _failure(error) from error

    @contextmanager
    def _reader(self) -> Iterator[sqlite3.Connection]:
        """A connection of its own, so that a long read never holds up a commit."""
        try:
            try:
                db = self._readers.get_nowait()
            except Empty:
                db = self._connect()
            try:
                yield db
            finally:
                self._readers.put(db)
        except sqlite3.Error as error:
            raise _failure(error) from error

    def read(self, wanted: Mapping[Key, Seen]) -> list[Stored | None]:
        with self._transaction("BEGIN") as db:
            return [_read_one(db, key, seen) for key, seen in wanted.items()]

    def payloads(self, wanted: Sequence[LogPlaces]) -> list[list[bytes | None]]:
        query = "SELECT payload FROM json_each(?) AS wanted LEFT JOIN log ON epoch = ? AND position = wanted.value"
        with self._reader() as db, db:
            db.execute("BEGIN")  # one read lock for them all
            return [[row[0] for row in db.execute(query, (str(list(indexes)), epoch))] for _, epoch, indexes in wanted]

    def record(self, key: Key) -> Found | None:
        with self._reader() as db:
            row = db.execute(_FOUND.format(record=_RECORD) + " AND rollout_id = ?", key).fetchone()
        return Found(*row) if row else None

    def commit(self, changes: Sequence[Change]) -> list[bool]:
        with self._transaction("BEGIN IMMEDIATE") as db:
            applied = [_apply_to_head(db, change) for change in changes]
            rows = [
                (change.epoch, index, *row)
                for change, is_applied in zip(changes, applied, strict=True)
                if is_applied
                for index, row in enumerate(change.rows, change.first_index)
            ]
            db.executemany("INSERT INTO log VALUES (?, ?, ?, ?)", rows)
            self._count(db, compress(changes, applied))
        return applied

    def _count(self, db: sqlite3.Connection, changes: Iterable[Change]) -> None:
        now = int(time.time()) // 60
        sums: dict[tuple[int, str, str], int] = defaultdict(int)
        for change in changes:
            for minute, amounts in ((0, change.totals), (now, change.activity)):
                for name, amount in amounts.items():
                    sums[minute, change.key.run, name] += amount
        query = "INSERT INTO counters VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET amount = amount + excluded.amount"
        db.executemany(query, [(*counter, amount) for counter, amount in sums.items()])
        if now != self._pruned_in:
            self._pruned_in = now
            db.execute("DELETE FROM counters WHERE minute BETWEEN 1 AND ?", [now - ACTIVITY_MINUTES - 1])

    def scan(self, scan: Scan) -> list[Found]:
        query = _FOUND.format(record=_RECORD if scan.with_records else "NULL") + " AND opened >= ? AND opened < ?"
        since, until = scan.since, scan.until
        values: list[object] = [joined_labels([label]) for label in scan.labels]
        query += " AND instr(labels, ?)" * len(values)
        if scan.after:
            since, until = (
                (since, min(until, scan.after[0] + 1)) if scan.newest_first else (max(since, scan.after[0]), until)
            )
            query += f" AND (+opened, rollout_id) {'<' if scan.newest_first else '>'} (?, ?)"
            values += scan.after
        query += " ORDER BY opened DESC, rollout_id DESC" if scan.newest_first else " ORDER BY opened, rollout_id"
        with self._reader() as db:
            rows = db.execute(query + " LIMIT ?", [scan.run, since, until, *values, scan.limit]).fetchall()
        return [Found(*row) for row in rows]

    def runs(self) -> dict[str, int]:
        with self._reader() as db:
            return dict(db.execute("SELECT run, count(*) FROM rollouts GROUP BY run").fetchall())

    def totals(self, run: str) -> dict[str, int]:
        with self._reader() as db:
            return dict(db.execute("SELECT name, amount FROM counters WHERE minute = 0 AND run = ? AND amount", [run]))

    def activity(self, run: str, since_minute: int) -> dict[tuple[int, str], int]:
        query = "SELECT minute, name, amount FROM counters WHERE minute >= max(?, 1) AND run = ? AND amount"
        with self._reader() as db:
            return {(minute, name): amount for minute, name, amount in db.execute(query, (since_minute, run))}

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._path.parent.glob(f"{FILE_NAME}*"))

    def probe(self) -> None:
        with self._transaction("BEGIN IMMEDIATE") as db:
            db.execute("UPDATE meta SET value = value + 1 WHERE name = 'probes'")

    def close(self) -> None:
        while not self._readers.empty():
            self._readers.get().close()
        with self._lock:
            self._writer.close()


def _switch_to_wal(db: sqlite3.Connection) -> None:
    """The one statement that does not wait for a server which is starting beside this one."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _failure(error: sqlite3.Error) -> Unavailable:
    if getattr(error, "sqlite_errorcode", None) in _NO_ROOM:
        return StoreFull()
    return Unavailable("store_unavailable", f"the store failed ({error}); send this again")


def _read_one(db: sqlite3.Connection, key: Key, seen: Seen) -> Stored | None:
    row = db.execute(
        "SELECT epoch, revision, length, head FROM rollouts WHERE run = ? AND rollout_id = ?", key
    ).fetchone()
    if row is None:
        return None
    epoch, revision, length, head = row
    start = seen.length if epoch == seen.epoch else 0
    if start == length:
        return Stored(epoch, revision, head, [])
    found = dict(db.execute("SELECT position, entry FROM log WHERE epoch = ? AND position >= ?", (epoch, start)))
    return Stored(epoch, revision, head, [found.get(index, b"") for index in range(start, length)])


def _apply_to_head(db: sqlite3.Connection, change: Change) -> bool:
    """Everything but the new rows, which the batch inserts together."""
    seen, filing = change.seen, change.filing
    revision, length = seen.revision + 1, change.first_index + len(change.rows)
    if not change.epoch:
        applied = db.execute("DELETE FROM rollouts WHERE epoch = ? AND revision = ?", seen[:2])
    elif filing is None:
        query = "UPDATE rollouts SET revision = ?, length = ? WHERE epoch = ? AND revision = ?"
        applied = db.execute(query, (revision, length, *seen[:2]))
    else:
        values = (change.epoch, revision, length, filing.opened, joined_labels(filing.labels), filing.head)
        columns = "epoch, revision, length, opened, labels, head"
        if seen.epoch:
            query = f"UPDATE OR IGNORE rollouts SET ({columns}) = (?, ?, ?, ?, ?, ?) WHERE epoch = ? AND revision = ?"
            applied = db.execute(query, (*values, *seen[:2]))
        else:
            query = f"INSERT OR IGNORE INTO rollouts ({columns}, run, rollout_id) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            applied = db.execute(query, (*values, *change.key))
    if not applied.rowcount:
        return False
    if seen.epoch and change.epoch != seen.epoch:
        db.execute("DELETE FROM log WHERE epoch = ?", [seen.epoch])
        if change.epoch and change.record is None:
            db.execute("UPDATE records SET epoch = ? WHERE epoch = ?", (change.epoch, seen.epoch))
        else:
            db.execute("DELETE FROM records WHERE epoch = ?", [seen.epoch])
    elif seen.epoch and change.record == b"":
        db.execute("DELETE FROM records WHERE epoch = ?", [seen.epoch])
    if change.epoch and change.record:
        db.execute("REPLACE INTO records VALUES (?, ?)", (change.epoch, change.record))
    return True
