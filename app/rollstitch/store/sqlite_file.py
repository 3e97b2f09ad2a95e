"""The embedded store's file: its schema, how it is opened for durability, and the connections to it."""

import sqlite3
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue

from rollstitch.records.errors import Unavailable
from rollstitch.store.protocol import FORMAT_VERSION, StoreFull, UnusableStore, check_format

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
_BUSY_SECONDS = 30
# A quota or a limit on file size shows as a failed write.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class SqliteFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        self._lock = threading.Lock()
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
    def transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._writer as db:
                db.execute(begin)
                yield db
        except sqlite3.Error as error:
            raise _failure(error) from error

    @contextmanager
    def reader(self) -> Iterator[sqlite3.Connection]:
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

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._path.parent.glob(f"{FILE_NAME}*"))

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
