"""To hold another backend to the contract, add it to ``BACKENDS``: a function from a scratch folder to a store."""

import pytest

from rollstitch.store.sqlite import SqliteStore

BACKENDS = {"sqlite": SqliteStore}


@pytest.fixture(params=BACKENDS)
def connect(request, tmp_path):
    """Each call gives another connection to the same store."""
    opened = []

    def connect():
        opened.append(BACKENDS[request.param](tmp_path))
        return opened[-1]

    yield connect
    for store in opened:
        store.close()


@pytest.fixture
def store(connect):
    return connect()
