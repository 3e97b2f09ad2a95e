"""What every backend of the `Store` protocol must do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollstitch.ledger.log import Row
from rollstitch.store.protocol import Change, Filing, Key, LogPlaces, Scan, Seen, Stored

KEY, FILING, CREATED = Key("run", "r"), Filing(b"head", 10, []), Seen(1, 1, 2)


@pytest.fixture
def filled(store):
    assert store.commit([Change(KEY, Seen(), 1, [Row(b"e0", b"p0"), Row(b"e1")], FILING, b"record")]) == [True]
    return store


def read(store, seen=None):
    return store.read({KEY: seen or Seen()})[0]


def test_a_reader_gets_only_the_entries_that_it_has_not_seen(filled):
    assert filled.commit([Change(KEY, CREATED, 1, [Row(b"e2", b"p2")])]) == [True]
    assert read(filled, CREATED) == Stored(1, 2, b"head", [b"e2"])
    assert read(filled, Seen(9, 1, 2)).entries == [b"e0", b"e1", b"e2"]
    assert filled.payloads([LogPlaces(KEY, 1, [2, 1, 0, 7])])[0] == [b"p2", None, b"p0", None]
    assert filled.read({Key("other", "r"): Seen()}) == [None]


@pytest.mark.parametrize(
    ("seen", "epoch"), [(Seen(), 2), (Seen(1, 0, 2), 1), (Seen(1, 2, 2), 2), (Seen(5, 1, 2), 5), (Seen(1, 2, 2), 0)]
)
def test_a_stale_change_does_nothing_and_spares_its_batch(filled, seen, epoch):
    before = read(filled), filled.record(KEY)
    stale = Change(KEY, seen, epoch, [Row(b"x", b"x")], Filing(b"x", 1, []), b"x")
    assert filled.commit([stale, Change(Key("run", "s"), Seen(), 7, [], FILING)]) == [False, True]
    assert (read(filled), filled.record(KEY)) == before


@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize(("given", "kept"), [(None, b"record"), (b"", None), (b"new", b"new")])
def test_a_change_keeps_removes_or_replaces_the_record(filled, epoch, given, kept):
    filled.commit([Change(KEY, CREATED, epoch, [], FILING, given)])
    assert filled.record(KEY).record == kept


def test_a_new_epoch_clears_the_log(filled):
    filled.commit([Change(KEY, CREATED, 2, [Row(b"new")], FILING)])
    assert read(filled, CREATED) == Stored(2, 2, b"head", [b"new"])
    assert filled.payloads([LogPlaces(KEY, 1, [0])])[0] == [None]


def test_deleting_leaves_nothing(filled):
    assert filled.commit([Change(KEY, CREATED, 0, [])]) == [True]
    assert (read(filled), filled.record(KEY), filled.payloads([LogPlaces(KEY, 1, [0])])[0]) == (None, None, [None])
    assert (filled.runs(), filled.scan(Scan("run", 9))) == ({}, [])


def test_connections_share_the_store_and_one_of_rival_changes_lands(filled, connect):
    stores = [connect() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        landed = threads.map(lambda store: store.commit([Change(KEY, CREATED, 1, [Row(b"x")])])[0], stores)
    assert sorted(landed) == [False, False, False, True]
    assert read(filled).entries == [b"e0", b"e1", b"x"]
    assert {store.store_id for store in stores} == {filled.store_id}


def test_a_scan_orders_narrows_and_resumes(store):
    filed = [("c", 1, ["x"]), ("b", 2, ["x", "y"]), ("a", 2, ["xy"]), ("d", 3, ["y"])]
    for epoch, (name, opened, labels) in enumerate(filed, 1):
        store.commit([Change(Key("run", name), Seen(), epoch, [], Filing(b"h", opened, labels), name.encode())])

    def names(limit=9, **options):
        return "".join(found.rollout_id for found in store.scan(Scan("run", limit, **options)))

    assert (names(), names(2), names(newest_first=True)) == ("cabd", "ca", "dbac")
    assert (names(labels=["x"]), names(labels=["x", "y"]), names(since=2, until=3)) == ("cb", "b", "ab")
    assert (names(after=(2, "a")), names(after=(2, "b"), newest_first=True)) == ("bd", "ac")
    assert store.scan(Scan("run", 1, with_records=True))[0].record == b"c"
    assert store.runs() == {"run": 4}


def test_a_probe_changes_no_rollout_and_the_store_has_a_size(filled):
    before = read(filled)
    filled.probe()
    assert read(filled) == before
    assert filled.size() > 0
