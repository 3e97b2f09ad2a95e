"""The embedded store's file: its schema, how it is opened for durability, and the connections to it."""

import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from os.path import samestat
from pathlib import Path
from queue import Empty, SimpleQueue

import apsw

from rollstitch.errors import Unavailable
from rollstitch.store.protocol import FORMAT_VERSION, StoreFull, StoreReplaced, UnusableStore, check_format

FILE_NAME = "rollstitch.sqlite3"
_FORMAT_1 = (
    "CREATE TABLE meta (name TEXT PRIMARY KEY, value)",  # a run's settings too, as RUN/NAME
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
_FORMAT_2 = (
    "ALTER TABLE rollouts ADD COLUMN indexed_length INTEGER NOT NULL DEFAULT 0",
    """CREATE TABLE mentions (
        epoch INTEGER, name TEXT, position INTEGER, PRIMARY KEY (epoch, name, position)) WITHOUT ROWID""",
    "CREATE TABLE cleared (epoch INTEGER PRIMARY KEY)",  # logs whose rows have yet to be freed
    "CREATE TABLE commits (number INTEGER PRIMARY KEY, keys BLOB NOT NULL)",
    """CREATE TABLE notices (
        run TEXT, rollout_id TEXT, group_id TEXT, stamp TEXT NOT NULL,
        PRIMARY KEY (run, group_id, rollout_id)) WITHOUT ROWID""",
    "CREATE TABLE cards (run TEXT NOT NULL, name TEXT NOT NULL, place TEXT, value BLOB NOT NULL, UNIQUE (run, name))",
    "CREATE INDEX cards_by_place ON cards (run, place) WHERE place IS NOT NULL",
    "CREATE TABLE card_counts (run TEXT, name TEXT, amount INTEGER NOT NULL, PRIMARY KEY (run, name)) WITHOUT ROWID",
)
_STORE_ID = "SELECT value FROM meta WHERE name = 'store_id'"
_BUSY_SECONDS, _ALONE_SECONDS = 30, 3
_OLDEST_SQLITE = (3, 51, 3)  # before it, two connections that write to one WAL can corrupt the file
# A quota or a limit on file size shows as a failed write.
_NO_ROOM = (apsw.SQLITE_FULL, apsw.SQLITE_IOERR_WRITE, apsw.SQLITE_IOERR_SHMSIZE)


class SqliteFile:
    def __init__(self, directory: Path) -> None:
        _check_library()
        self._path = directory.absolute() / FILE_NAME
        self._lock = threading.Lock()
        self._readers: SimpleQueue[apsw.Connection] = SimpleQueue()
        self._is_replaced = False
        try:
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            if self._path.exists():
                _raise_format(self._path)
            self._writer = self._connect(apsw.SQLITE_OPEN_CREATE)
            self.store_id = self._prepare()
            self._wal_path = Path(self._writer.filename_wal)
            self._file_stat, self._wal_stat = self._path.stat(), self._wal_path.stat()
        except (OSError, apsw.Error) as error:
            raise UnusableStore(f"cannot open the store at {directory} ({error}); name a writable folder") from None

    def _connect(self, flags: int = 0) -> apsw.Connection:
        # Each number of rows makes a statement of its own.
        connection = apsw.Connection(str(self._path), apsw.SQLITE_OPEN_READWRITE | flags, statementcachesize=512)
        connection.set_busy_timeout(_BUSY_SECONDS * 1000)
        connection.pragma("synchronous", "FULL")
        connection.pragma("fullfsync", "ON")  # on macOS a plain fsync stops at the drive's cache
        return connection

    def _prepare(self) -> str:
        db = self._writer
        check_format(db.pragma("user_version"), str(self._path))
        db.pragma("page_size", 8192)
        _switch_to_wal(db)
        db.pragma("wal_autocheckpoint", 4096)
        db.pragma("journal_size_limit", 64 * 2**20)
        db.pragma("cache_size", -32768)
        db.pragma("secure_delete", "OFF")  # some builds overwrite freed pages, which doubles a retire's writes
        with _writing(db):
            version = db.pragma("user_version")
            check_format(version, str(self._path))  # again, for a newer server that is starting beside this one
            if not version:
                db.execute(";".join(_FORMAT_1))
                db.execute("INSERT INTO meta VALUES ('store_id', ?), ('probes', 0)", [uuid.uuid4().hex])
            _migrate(db)
        return str(db.execute(_STORE_ID).get)

    @contextmanager
    def transaction(self) -> Iterator[apsw.Connection]:
        self._refuse_if_replaced()
        try:
            with self._lock, _writing(self._writer):
                yield self._writer
        except apsw.Error as error:
            raise _failure(error) from error
        finally:
            self._check_files()  # afterwards, because SQLite gladly commits to a file that has lost its name

    @contextmanager
    def brief_reader(self) -> Iterator[apsw.Connection]:
        """Between commits, on their connection. Any other must read its pages again after each of them."""
        self._refuse_if_replaced()
        try:
            with self._lock, self._writer:
                yield self._writer
        except apsw.Error as error:
            raise _failure(error) from error

    @contextmanager
    def reader(self) -> Iterator[apsw.Connection]:
        """The store as of one instant, on a connection of its own, so that a long read never holds up a commit."""
        self._refuse_if_replaced()
        try:
            try:
                db = self._readers.get_nowait()
            except Empty:
                self._check_files()
                db = self._connect()
            try:
                with db:
                    yield db
            finally:
                self._readers.put(db)
        except apsw.Error as error:
            raise _failure(error) from error

    def _check_files(self) -> None:
        try:
            if not self._has_its_files():
                self._is_replaced = True
        except (FileNotFoundError, NotADirectoryError):
            self._is_replaced = True
        except OSError as error:
            raise _failure(error) from error
        self._refuse_if_replaced()

    def _has_its_files(self) -> bool:
        file, wal = self._path.stat(), self._wal_path.stat()
        # Both are open, so no other file can be given their inodes.
        if not (samestat(file, self._file_stat) and samestat(wal, self._wal_stat)):
            return False
        if file.st_mtime_ns == self._file_stat.st_mtime_ns:
            return True
        self._file_stat = file  # a checkpoint wrote to it, or another store was copied over it
        return _id_without_wal(self._path) in (self.store_id, None)

    def _refuse_if_replaced(self) -> None:
        if self._is_replaced:
            raise StoreReplaced("the store's files were deleted, moved or replaced")

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._path.parent.glob(f"{FILE_NAME}*"))

    def close(self) -> None:
        while not self._readers.empty():
            self._readers.get().close()
        with self._lock:
            self._writer.close()


def _check_library() -> None:
    version = apsw.sqlite_lib_version()
    if tuple(map(int, version.split("."))) < _OLDEST_SQLITE:
        raise UnusableStore(
            f"apsw was built against SQLite {version}, which can corrupt a store; install a wheel, which brings "
            "its own: pip install --force-reinstall --only-binary apsw apsw"
        )


def _raise_format(path: Path) -> None:
    """Only with the file to itself: an older server that still had it open would write rows that break the new ones."""
    deadline = time.monotonic() + _ALONE_SECONDS
    while True:
        with closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)) as db:
            db.set_busy_timeout(_BUSY_SECONDS * 1000)
            if not 0 < db.pragma("user_version") < FORMAT_VERSION:
                return
            db.set_busy_timeout(0)  # two that start together must let go of the file, or each would wait for the other
            db.pragma("locking_mode", "EXCLUSIVE")
            with suppress(apsw.BusyError), _writing(db):
                _migrate(db)
                return
        if time.monotonic() > deadline:
            raise UnusableStore(
                f"the store at {path.parent} has an older format, and another program has it open; "
                "stop all of its servers, then start this one again"
            )
        time.sleep(random.uniform(0, 0.05))


def _migrate(db: apsw.Connection) -> None:
    """Within one transaction, so a crash leaves the old format or the new."""
    if db.pragma("user_version") < 2:
        db.execute(";".join(_FORMAT_2))
        db.pragma("user_version", FORMAT_VERSION)


def _id_without_wal(path: Path) -> str | None:
    """None before the first checkpoint, and at times during one."""
    flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
    try:
        with closing(apsw.Connection(f"{path.as_uri()}?immutable=1", flags=flags)) as db:
            store_id: str | None = db.execute(_STORE_ID).get
    except apsw.Error:
        return None
    return store_id


@contextmanager
def _writing(db: apsw.Connection) -> Iterator[None]:
    """Takes the write lock first, which apsw's own ``with`` does not."""
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.execute("COMMIT")
    finally:
        if db.in_transaction:  # SQLite rolls back by itself after some failures, such as a full disk
            db.execute("ROLLBACK")


def _switch_to_wal(db: apsw.Connection) -> None:
    """The one statement that does not wait for a server which is starting beside this one."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.pragma("journal_mode", "WAL")
            return
        except apsw.BusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _failure(error: Exception) -> Unavailable:
    if getattr(error, "extendedresult", None) in _NO_ROOM:
        return StoreFull()
    return Unavailable("store_unavailable", f"the store failed ({error}); send this again")
