import json
import uuid

import httpx
import pytest

from rollstitch import AsyncClient
from tests.support import ServerProcess, byte_tokenizer


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    process = ServerProcess(tmp_path_factory.mktemp("store"))
    yield process
    process.stop()


@pytest.fixture
def start_server():
    started = []

    def start(store, *flags, **options):
        started.append(ServerProcess(store, *flags, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def run():
    return f"run-{uuid.uuid4().hex}"


@pytest.fixture
async def client(server, run):
    async with AsyncClient(server.url, run=run) as client:
        yield client


@pytest.fixture
async def http(server, run):
    async with httpx.AsyncClient(base_url=server.url, params={"run": run}, timeout=60) as http:
        yield http


@pytest.fixture(scope="session")
def tokenizer_file(tmp_path_factory):
    """Ids 0 to 255 are bytes; then come "ab", "<|im_start|>" and "<|im_end|>"."""
    path = tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"
    path.write_text(json.dumps(byte_tokenizer()))
    return path
