"""What the embedded store refuses to open."""

from contextlib import closing

import apsw
import pytest

from rollstitch.store.protocol import FORMAT_VERSION, UnusableStore
from rollstitch.store.sqlite.file import FILE_NAME
from rollstitch.store.sqlite.store import SqliteStore


def test_a_store_of_a_newer_format_is_refused(tmp_path):
    with closing(apsw.Connection(str(tmp_path / FILE_NAME))) as db:
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION + 1}")
    with pytest.raises(UnusableStore, match="upgrade rollstitch"):
        SqliteStore(tmp_path)


def test_a_file_that_is_no_database_is_refused_and_left_alone(tmp_path):
    (tmp_path / FILE_NAME).write_text("notes" * 100)
    with pytest.raises(UnusableStore, match="cannot open"):
        SqliteStore(tmp_path)
    assert (tmp_path / FILE_NAME).read_text() == "notes" * 100


@pytest.mark.parametrize("version", ["3.9.2", "3.40.1", "3.51.2"])
def test_an_sqlite_that_can_corrupt_a_shared_file_is_refused(tmp_path, monkeypatch, version):
    monkeypatch.setattr(apsw, "sqlite_lib_version", lambda: version)
    with pytest.raises(UnusableStore, match=f"SQLite {version}.*pip install"):
        SqliteStore(tmp_path)
