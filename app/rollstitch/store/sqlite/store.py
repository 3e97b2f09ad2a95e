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
    Change,
    Found,
    Key,
    LogPlaces,
    Scan,
    Seen,
    Stored,
    joined_labels,
)
from rollstitch.store.sqlite.file import SqliteFile

_FOUND = "SELECT opened, rollout_id, head, {record} FROM rollouts WHERE run = ?"
_HEADS = """SELECT epoch, revision, length, head FROM json_each(?) AS wanted LEFT JOIN rollouts
    ON run = json_extract(wanted.value, '$[0]') AND rollout_id = json_extract(wanted.value, '$[1]')"""
_RECORD = "(SELECT record FROM records WHERE records.epoch = rollouts.epoch)"


class SqliteStore:
    def __init__(self, directory: Path) -> None:
        self._file = SqliteFile(directory)
        self.store_id = self._file.store_id
        self._pruned_in = 0

    def read(self, wanted: Mapping[Key, Seen]) -> list[Stored | None]:
        with self._file.reader() as db:
            heads: list[Any] = db.execute(_HEADS, [orjson.dumps(list(map(tuple, wanted))).decode()]).fetchall()
            return [_with_entries(db, seen, *head) for seen, head in zip(wanted.values(), heads, strict=True)]

    def payloads(self, wanted: Sequence[LogPlaces]) -> list[list[bytes | None]]:
        query = "SELECT payload FROM json_each(?) AS wanted LEFT JOIN log ON epoch = ? AND position = wanted.value"
        with self._file.reader() as db:
            return [[row[0] for row in db.execute(query, (str(list(indexes)), epoch))] for _, epoch, indexes in wanted]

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
            self._count(db, compress(changes, applied))
        return applied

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


def _with_entries(
    db: apsw.Connection, seen: Seen, epoch: int | None, revision: int, length: int, head: bytes
) -> Stored | None:
    if epoch is None:
        return None
    start = seen.length if epoch == seen.epoch else 0
    if start == length:
        return Stored(epoch, revision, head, [])
    found = dict(db.execute("SELECT position, entry FROM log WHERE epoch = ? AND position >= ?", (epoch, start)))
    return Stored(epoch, revision, head, [found.get(index, b"") for index in range(start, length)])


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
