import pytest

from tests.capture.continuation.chat import Chat
from tests.capture.continuation.tape import Tape, TapedVllm
from tests.capture.support import with_middleware


@pytest.fixture(scope="package")
def tape():
    return Tape()


@pytest.fixture
def engine(tape):
    yield (engine := TapedVllm(tape))
    assert engine.unrecorded == []


@pytest.fixture
async def chat(engine, server, client):
    async with with_middleware(engine, server, continuation="exact") as url:
        yield Chat(client, url)
