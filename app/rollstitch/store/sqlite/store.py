"""The embedded store: one SQLite file in WAL mode. A batch of changes is one transaction and one sync."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import apsw
import orjson

from rollstitch.store.protocol import (
    ACTIVITY_MINUTES,
    REMEMBERED_COMMITS,
    Change,
    Found,
    Key,
    LogNames,
    LogPlaces,
    Scan,
    Seen,
    Stored,
    joined_labels,
)
from rollstitch.store.sqlite.file import SqliteFile

_FOUND = "SELECT opened, rollout_id, head, {record} FROM rollouts WHERE run = ?"
_HEADS = """SELECT epoch, revision, head, length, indexed_length FROM json_each(?) AS wanted LEFT JOIN rollouts
    ON run = json_extract(wanted.value, '$[0]') AND rollout_id = json_extract(wanted.value, '$[1]')"""
_RECORD = "(SELECT record FROM records WHERE records.epoch = rollouts.epoch)"
_MENTIONS = """SELECT position, entry FROM json_each(?) AS wanted CROSS JOIN mentions
    LEFT JOIN log USING (epoch, position) WHERE mentions.epoch = ? AND name = wanted.value"""
_FREED_BYTES, _FREED_ROWS = 16 * 2**20, 8192  # in one transaction


class SqliteStore:
    def __init__(self, directory: Path) -> None:
        self._file = SqliteFile(directory)
        self.store_id = self._file.store_id
        self._pruned_in = 0
        self._is_untidy = True

    def read(self, wanted: Mapping[Key, Seen], most: int) -> list[Stored | None]:
        found: list[Stored | None] = []
        with self._file.reader() as db:
            heads: list[Any] = db.execute(_HEADS, [_listed(map(tuple, wanted))]).fetchall()
            for seen, (epoch, revision, head, length, indexed) in zip(wanted.values(), heads, strict=True):
                new = range(seen.length if epoch == seen.epoch else 0, length or 0)
                entries = _column(db, "entry", epoch, new) if 0 < len(new) <= most else []
                found.append(None if epoch is None else Stored(epoch, revision, head, length, indexed, entries))
        return found

    def entries(self, wanted: Sequence[LogPlaces]) -> list[list[bytes] | None]:
        with self._file.reader() as db:
            return [_column(db, "entry", epoch, indexes) if _lasts(db, epoch) else None for _, epoch, indexes in wanted]

    def index(self, named: Sequence[tuple[LogNames, int]]) -> None:
        with self._file.transaction() as db:
            for (_, epoch, names), start in named:
                query = "UPDATE rollouts SET indexed_length = ? WHERE epoch = ? AND indexed_length = ?"
                db.execute(query, (start + len(names), epoch, start))
                if db.changes():
                    query = "INSERT INTO mentions SELECT ?, value, ? + key FROM json_each(?)"
                    db.execute(query, (epoch, start, _listed(names)))

    def mentions(self, wanted: Sequence[LogNames]) -> list[list[tuple[int, bytes]] | None]:
        with self._file.reader() as db:
            return [
                [(place, entry or b"") for place, entry in db.execute(_MENTIONS, (_listed(names), epoch))]
                if _lasts(db, epoch)
                else None
                for _, epoch, names in wanted
            ]

    def payloads(self, wanted: Sequence[LogPlaces]) -> list[list[bytes | None]]:
        with self._file.reader() as db:
            return [[each or None for each in _column(db, "payload", epoch, indexes)] for _, epoch, indexes in wanted]

    def record(self, key: Key) -> Found | None:
        with self._file.reader() as db:
            row = db.execute(_FOUND.format(record=_RECORD) + " AND rollout_id = ?", key).fetchone()
        return Found(*row) if row else None

    def commit(self, changes: Sequence[Change]) -> list[bool]:
        with self._file.transaction() as db:
            applied = [_apply_to_head(db, change) for change in changes]
            rows = [
                (change.epoch, index, *row)
                for change, is_applied in zip(changes, applied, strict=True)
                if is_applied
                for index, row in enumerate(change.rows, change.first_index)
            ]
            db.executemany("INSERT INTO log VALUES (?, ?, ?, ?)", rows)
            if landed := list(compress(changes, applied)):
                self._count(db, landed)
                query = "INSERT INTO commits (keys) VALUES (?)"
                db.execute(query, [orjson.dumps([tuple(change.key) for change in landed])])
                if (number := db.last_insert_rowid()) % REMEMBERED_COMMITS == 0:
                    db.execute("DELETE FROM commits WHERE number <= ?", [number - REMEMBERED_COMMITS])
            if any(change.seen.epoch not in (0, change.epoch) for change in landed):
                self._is_untidy = _free_some(db)
        return applied

    def changed(self, since: Sequence[int] | None) -> tuple[Sequence[int], set[Key] | None]:
        with self._file.reader() as db:
            latest = db.execute("SELECT coalesce(max(number), 0) FROM commits").get
            if since is None or latest - since[0] > REMEMBERED_COMMITS:
                return [latest], None
            commits: list[Any] = db.execute("SELECT keys FROM commits WHERE number > ?", since).fetchall()
        return [latest], {Key(*key) for (keys,) in commits for key in orjson.loads(keys)}

    def tidy(self) -> bool:
        if self._is_untidy:
            with self._file.transaction() as db:
                self._is_untidy = _free_some(db)
        return self._is_untidy

    def _count(self, db: apsw.Connection, changes: Iterable[Change]) -> None:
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
        with self._file.reader() as db:
            rows = db.execute(query + " LIMIT ?", [scan.run, since, until, *values, scan.limit])
            return [Found(*row) for row in rows]

    def runs(self) -> dict[str, int]:
        with self._file.reader() as db:
            return dict(db.execute("SELECT run, count(*) FROM rollouts GROUP BY run"))

    def totals(self, run: str) -> dict[str, int]:
        with self._file.reader() as db:
            return dict(db.execute("SELECT name, amount FROM counters WHERE minute = 0 AND run = ? AND amount", [run]))

    def activity(self, run: str, since_minute: int) -> dict[tuple[int, str], int]:
        query = "SELECT minute, name, amount FROM counters WHERE minute >= max(?, 1) AND run = ? AND amount"
        with self._file.reader() as db:
            return {(minute, name): amount for minute, name, amount in db.execute(query, (since_minute, run))}

    def size(self) -> int:
        return self._file.size()

    def probe(self) -> None:
        with self._file.transaction() as db:
            db.execute("UPDATE meta SET value = value + 1 WHERE name = 'probes'")

    def close(self) -> None:
        self._file.close()


def _listed(values: Iterable[object]) -> str:
    return orjson.dumps(list(values)).decode()


def _lasts(db: apsw.Connection, epoch: int) -> bool:
    return bool(db.execute("SELECT 1 FROM rollouts WHERE epoch = ?", [epoch]).get)


def _column(db: apsw.Connection, name: str, epoch: int, indexes: Sequence[int]) -> list[bytes]:
    """Empty for each row that is not there."""
    query = f"SELECT {name} FROM json_each(?) AS wanted LEFT JOIN log ON epoch = ? AND position = wanted.value"
    return [value or b"" for (value,) in db.execute(query, (_listed(indexes), epoch))]


def _free_some(db: apsw.Connection) -> bool:
    """True if more is left. SQLite reads every page that it frees, so a large log would hold up all other writes."""
    query = """DELETE FROM log WHERE rowid IN (SELECT id FROM (
        SELECT id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS before FROM (
            SELECT log.rowid AS id, length(entry) + coalesce(length(payload), 0) AS size
            FROM cleared CROSS JOIN log USING (epoch) LIMIT ?)) WHERE before < ?)"""
    db.execute(query, (_FREED_ROWS, _FREED_BYTES))
    query = "DELETE FROM cleared WHERE NOT EXISTS (SELECT 1 FROM log WHERE epoch = cleared.epoch) RETURNING epoch"
    db.executemany("DELETE FROM mentions WHERE epoch = ?", db.execute(query).fetchall())
    return bool(db.execute("SELECT 1 FROM cleared LIMIT 1").get)


def _apply_to_head(db: apsw.Connection, change: Change) -> bool:
    """Everything but the new rows, which the batch inserts together."""
    seen, filing = change.seen, change.filing
    revision, length = seen.revision + 1, change.first_index + len(change.rows)
    if not change.epoch:
        db.execute("DELETE FROM rollouts WHERE epoch = ? AND revision = ?", seen[:2])
    elif filing is None:
        query = "UPDATE rollouts SET revision = ?, length = ? WHERE epoch = ? AND revision = ?"
        db.execute(query, (revision, length, *seen[:2]))
    else:
        values = (change.epoch, revision, length, filing.opened, joined_labels(filing.labels), filing.head)
        columns = "epoch, revision, length, opened, labels, head"
        if seen.epoch:
            query = f"UPDATE OR IGNORE rollouts SET ({columns}) = (?, ?, ?, ?, ?, ?) WHERE epoch = ? AND revision = ?"
            db.execute(query, (*values, *seen[:2]))
        else:
            query = f"INSERT OR IGNORE INTO rollouts ({columns}, run, rollout_id) VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            db.execute(query, (*values, *change.key))
    if not db.changes():
        return False
    if seen.epoch and change.epoch != seen.epoch:
        db.execute("INSERT INTO cleared VALUES (?)", [seen.epoch])
        db.execute("UPDATE rollouts SET indexed_length = 0 WHERE epoch = ?", [change.epoch])
        if change.epoch and change.record is None:
            db.execute("UPDATE records SET epoch = ? WHERE epoch = ?", (change.epoch, seen.epoch))
        else:
            db.execute("DELETE FROM records WHERE epoch = ?", [seen.epoch])
    elif seen.epoch and change.record == b"":
        db.execute("DELETE FROM records WHERE epoch = ?", [seen.epoch])
    if change.epoch and change.record:
        db.execute("REPLACE INTO records VALUES (?, ?)", (change.epoch, change.record))
    return True
