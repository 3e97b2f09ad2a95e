"""A store that lasts for one measurement, and the room that it takes."""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import apsw

from rollstitch.store.sqlite.file import FILE_NAME


@contextmanager
def scratch_store() -> Iterator[Path]:
    """In the working directory, because a sync to a memory-backed folder costs nothing."""
    with tempfile.TemporaryDirectory(prefix=".benchmark-", dir=Path.cwd()) as directory:
        yield Path(directory)


def file_bytes(store: Path) -> int:
    return sum(path.stat().st_size for path in store.iterdir())


def used_bytes(store: Path) -> int:
    """Without the pages that wait to be used again."""
    query = "SELECT (page_count - freelist_count) * page_size"
    query += " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    with closing(apsw.Connection(str(store / FILE_NAME))) as database:
        return database.execute(query).fetchone()[0]
