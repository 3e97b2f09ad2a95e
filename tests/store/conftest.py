"""Every backend of the ``location`` fixture is held to the contract."""

import pytest

from rollstitch.store.opening import open_store


@pytest.fixture
def connect(location):
    """Each call gives another connection to the same store."""
    opened = []

    def connect():
        opened.append(open_store(location))
        return opened[-1]

    yield connect
    for store in opened:
        store.close()


@pytest.fixture
def store(connect):
    return connect()
