"""Scans, counters and large values, against what plain Python makes of the same changes."""

import random
import time
from collections import Counter
from dataclasses import replace

import pytest

from rollstitch.ledger.log import LogRow
from rollstitch.service.queries import pages
from rollstitch.store.protocol import ACTIVITY_MINUTES, Change, Filing, Found, Key, LogPlaces, Scan, Seen

NOW = 1_800_000_000_000_000
LABEL_SHARES = {"common": 0.7, "commoner": 0.9, "rare": 0.02, 'odd="%.*é"': 0.3}


def expected(filed, scan):
    found = [
        Found(filing.opened, name, filing.head, record if scan.with_records else None)
        for name, (filing, record) in filed.items()
        if scan.since <= filing.opened < scan.until and set(scan.labels) <= set(filing.labels)
    ]
    if scan.after:
        found = [each for each in found if (each[:2] < scan.after if scan.newest_first else each[:2] > scan.after)]
    return sorted(found, reverse=scan.newest_first)


@pytest.mark.parametrize("instants", [2, 40, 10**6], ids=["nearly all tied", "some tied", "hardly any tied"])
def test_scans_filter_order_and_page_as_a_sorted_list_does(store, instants):
    chance, filed = random.Random(instants), {}
    for number in range(1500):
        labels = [label for label, share in LABEL_SHARES.items() if chance.random() < share]
        filing = Filing(b"head %d" % number, NOW + chance.randrange(instants), labels)
        filed[f"{chance.choice('aZ0')}{number}"] = filing, chance.choice([None, b"record %d" % number])
    store.commit([Change(Key("run", name), Seen(), n, [], *filed[name]) for n, name in enumerate(filed, 1)])
    store.commit([Change(Key("run2", "other"), Seen(), 9999, [], Filing(b"h", NOW, list(LABEL_SHARES)))])

    for number in range(24):
        scan = Scan("run", chance.choice([1, 7, 300]), chance.sample(list(LABEL_SHARES), number % 3))
        scan = replace(scan, newest_first=bool(number % 2), with_records=chance.random() < 0.5)
        if chance.random() < 0.4:
            since = NOW + chance.randrange(instants)
            scan = replace(scan, since=since, until=since + chance.randrange(instants))
        if chance.random() < 0.4:
            scan = replace(scan, after=(NOW + chance.randrange(instants), "a5"))
        assert store.scan(scan) == expected(filed, scan)[: scan.limit], scan
    for scan in Scan("run", 450), Scan("run", 450, ["common"], newest_first=True):
        assert [each for page in pages(store, scan) for each in page] == expected(filed, scan)
    assert store.runs() == {"run": 1500, "run2": 1}


def test_a_scan_goes_on_when_a_few_rollouts_that_it_wants_lie_far_apart(store):
    wanted = {3, 1100, 2999}
    filings = [Filing(b"h", NOW + n, ["all", "wanted"] if n in wanted else ["all"]) for n in range(3000)]
    store.commit([Change(Key("run", f"r{n}"), Seen(), n + 1, [], filing) for n, filing in enumerate(filings)])
    assert [each.opened - NOW for each in store.scan(Scan("run", 9, ["wanted"]))] == sorted(wanted)
    assert [each.opened - NOW for each in store.scan(Scan("run", 3000, ["all"]))] == list(range(3000))


def test_counters_sum_the_changes_that_landed_and_leave_out_zeros(store):
    chance, first_minute = random.Random(0), int(time.time()) // 60
    totals, activity = Counter(), Counter()
    changes = []
    for epoch in range(1, 200):
        change = Change(Key("run", f"r{epoch}"), Seen(), epoch, [], Filing(b"h", NOW, []))
        change.totals = {"cancels": epoch - 100, "reason:a b": chance.randint(-3, 9), "tokens": 2**33 + epoch}
        change.activity = {"cancels": epoch - 100, "reason:a b": chance.randint(1, 9)}
        totals.update(change.totals)
        activity.update(change.activity)
        changes.append(change)
    assert all(store.commit(changes))
    assert not any(store.commit(changes))
    store.commit([Change(Key("run2", "r"), Seen(), 999, [], Filing(b"h", NOW, []), None, {"x": 1}, {"x": 1})])

    last_minute = int(time.time()) // 60
    assert store.totals("run") == +totals
    for since in 0, first_minute - ACTIVITY_MINUTES, first_minute:
        found = store.activity("run", since)
        assert all(first_minute <= minute <= last_minute for minute, _ in found)
        assert {name: amount for (_, name), amount in found.items()} == +activity
    assert (store.activity("run", last_minute + 1), store.totals("none"), store.activity("none", 0)) == ({}, {}, {})


def test_deleting_a_rollout_can_take_back_its_totals(store):
    key = Key("run", "r")
    store.commit([Change(key, Seen(), 1, [], Filing(b"h", NOW, []), totals={"open": 1})])
    store.commit([Change(key, Seen(1, 1, 0), 0, [], totals={"open": -1})])
    assert store.totals("run") == {}


def test_large_values_and_long_logs_come_back_whole(store):
    blob, epoch = random.Random(0).randbytes(2**20), 2**62 + 1  # an epoch that no float holds
    logs = {Key("run", f"large{n}"): [LogRow(blob + bytes([n]), blob * 17 + bytes([n]))] for n in range(2)}
    logs[Key("run", "long")] = [LogRow(b"e%d" % n, b"p%d" % n) for n in range(10_000)]
    filing = Filing(blob, NOW, [])
    changes = [Change(key, Seen(), epoch + n, rows, filing, blob) for n, (key, rows) in enumerate(logs.items())]
    assert all(store.commit(changes))
    for change, stored in zip(changes, store.read(dict.fromkeys(logs, Seen()), 10**6), strict=True):
        assert stored == (change.epoch, 1, blob, len(change.rows), 0, [row.entry for row in change.rows])
        indexes = range(len(change.rows))
        assert store.payloads([LogPlaces(change.key, change.epoch, indexes)])[0] == [row.payload for row in change.rows]
        assert store.record(change.key).record == blob


def test_asking_for_nothing_gives_nothing(store):
    assert (
        store.read({}, 10**6),
        store.commit([]),
        store.payloads([LogPlaces(Key("run", "r"), 1, [])])[0],
        store.runs(),
    ) == (
        [],
        [],
        [],
        {},
    )
