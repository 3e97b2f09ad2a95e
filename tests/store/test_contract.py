"""What every backend of the `Store` protocol must do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rollstitch.ledger.log import LogRow
from rollstitch.store.protocol import REMEMBERED_COMMITS, Change, Filing, Key, LogNames, LogPlaces, Scan, Seen, Stored

KEY, FILING, CREATED = Key("run", "r"), Filing(b"head", 10, []), Seen(1, 1, 2)


@pytest.fixture
def filled(store):
    assert store.commit([Change(KEY, Seen(), 1, [LogRow(b"e0", b"p0"), LogRow(b"e1")], FILING, b"record")]) == [True]
    return store


def read(store, seen=None):
    return store.read({KEY: seen or Seen()}, 10**6)[0]


def test_settings_are_changed_by_name_and_belong_to_one_run(store):
    store.configure("run", {"a": b"1", "b": b"2"})
    store.configure("run.2", {"a": b"3"})
    store.configure("run", {"b": None, "c": b"4", "absent": None})
    assert [store.settings(run) for run in ("run", "run.2", "ru")] == [{"a": b"1", "c": b"4"}, {"a": b"3"}, {}]


def test_a_reader_gets_only_the_entries_that_it_has_not_seen(filled):
    assert filled.commit([Change(KEY, CREATED, 1, [LogRow(b"e2", b"p2")])]) == [True]
    assert read(filled, CREATED) == Stored(1, 2, b"head", 3, 0, [b"e2"])
    assert read(filled, Seen(9, 1, 2)).entries == [b"e0", b"e1", b"e2"]
    assert filled.payloads([LogPlaces(KEY, 1, [2, 1, 0, 7])])[0] == [b"p2", None, b"p0", None]
    assert filled.read({Key("other", "r"): Seen()}, 10**6) == [None]


@pytest.mark.parametrize(
    ("seen", "epoch"), [(Seen(), 2), (Seen(1, 0, 2), 1), (Seen(1, 2, 2), 2), (Seen(5, 1, 2), 5), (Seen(1, 2, 2), 0)]
)
def test_a_stale_change_does_nothing_and_spares_its_batch(filled, seen, epoch):
    before = read(filled), filled.record(KEY)
    stale = Change(KEY, seen, epoch, [LogRow(b"x", b"x")], Filing(b"x", 1, []), b"x")
    assert filled.commit([stale, Change(Key("run", "s"), Seen(), 7, [], FILING)]) == [False, True]
    assert (read(filled), filled.record(KEY)) == before


@pytest.mark.parametrize("epoch", [1, 2])
@pytest.mark.parametrize(("given", "kept"), [(None, b"record"), (b"", None), (b"new", b"new")])
def test_a_change_keeps_removes_or_replaces_the_record(filled, epoch, given, kept):
    filled.commit([Change(KEY, CREATED, epoch, [], FILING, given)])
    assert filled.record(KEY).record == kept


def test_a_new_epoch_clears_the_log(filled):
    filled.commit([Change(KEY, CREATED, 2, [LogRow(b"new")], FILING)])
    assert read(filled, CREATED) == Stored(2, 2, b"head", 1, 0, [b"new"])
    assert filled.payloads([LogPlaces(KEY, 1, [0])])[0] == [None]


def test_deleting_leaves_nothing(filled):
    assert filled.commit([Change(KEY, CREATED, 0, [])]) == [True]
    assert (read(filled), filled.record(KEY), filled.payloads([LogPlaces(KEY, 1, [0])])[0]) == (None, None, [None])
    assert (filled.runs(), filled.scan(Scan("run", 9))) == ({}, [])


def test_connections_share_the_store_and_one_of_rival_changes_lands(filled, connect):
    stores = [connect() for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        landed = threads.map(lambda store: store.commit([Change(KEY, CREATED, 1, [LogRow(b"x")])])[0], stores)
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


def test_a_log_that_is_too_far_ahead_is_read_in_slices_of_its_own_epoch(filled):
    assert filled.read({KEY: Seen()}, 1) == [Stored(1, 1, b"head", 2, 0, [])]
    assert filled.entries([LogPlaces(KEY, 1, range(1, 3)), LogPlaces(KEY, 9, [0])]) == [[b"e1", b""], None]


def test_entries_are_found_by_name_until_their_log_is_cleared(filled):
    filled.commit([Change(KEY, CREATED, 1, [LogRow(b"e2")])])
    for names, start in [(["a", ""], 0), (["late"], 0), (["early"], 9), (["a"], 2)]:
        filled.index([(LogNames(KEY, 1, names), start)])
    asked = [LogNames(KEY, 1, names) for names in (["a"], ["", "late", "early"], ["b"])]
    assert (read(filled).indexed, filled.mentions(asked)) == (3, [[(0, b"e0"), (2, b"e2")], [(1, b"e1")], []])
    filled.commit([Change(KEY, Seen(1, 2, 3), 2, [LogRow(b"new")], FILING)])
    assert (read(filled).indexed, filled.mentions([asked[0], LogNames(KEY, 2, ["a"])])) == (0, [None, []])


def test_another_connection_hears_which_rollouts_changed_or_that_it_is_too_far_behind(filled, connect):
    other = connect()
    since, keys = other.changed(None)
    assert (keys, other.changed(since)[1]) == (None, set())
    filled.commit(
        [Change(KEY, CREATED, 1, []), Change(Key("run", "stale"), Seen(8, CREATED.revision, CREATED.length), 8, [])]
    )
    filled.commit([Change(Key("other", "new"), Seen(), 7, [], FILING)])
    since, keys = other.changed(since)
    assert keys == {KEY, Key("other", "new")}
    for revision in range(2, REMEMBERED_COMMITS + 3):
        filled.commit([Change(KEY, Seen(1, revision, 2), 1, [])])
    assert other.changed(since)[1] is None
