"""A file or a folder that appears whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to create, which takes the place of ``path`` if the block ends well."""
    target = path.resolve()
    # On the same file system, for the rename. Missing parents are made only once there is something to put in them.
    nearest = next(parent for parent in target.parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".rollstitch-", dir=nearest) as scratch:
        fresh, earlier = Path(scratch, "new"), Path(scratch, "earlier")
        yield fresh
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if fresh.is_dir() and target.is_dir():  # a rename replaces a folder only if it is empty
                target.rename(earlier)
            fresh.replace(target)
        finally:
            if earlier.exists() and not target.exists():
                earlier.rename(target)
