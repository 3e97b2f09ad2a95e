import compileall
import functools
import json
import socket
import uuid
from contextlib import ExitStack

import httpx
import pytest

import rollstitch
from benchmarks.harness.servers import REDIS_SERVER
from rollstitch import AsyncClient
from tests.support import ServerProcess, byte_tokenizer

BACKENDS = ("sqlite", "redis", "cluster")


def pytest_addoption(parser):
    parser.addoption("--store", choices=BACKENDS, default="sqlite", help="the backend of the shared server")


def pytest_sessionstart():
    # Hundreds of servers start. Where Python is told to write no bytecode, each would compile the source again.
    compileall.compile_dir(rollstitch.__path__[0], quiet=2)


@pytest.fixture(scope="session")
def start_redis(tmp_path_factory):
    """Starts a durable Redis, or a cluster of three, that lasts for the session."""
    from benchmarks.harness import redis  # here, because only these tests need the redis package

    if not REDIS_SERVER:
        pytest.skip("redis-server is not installed")
    with ExitStack() as running:

        def start(backend="redis", *settings):
            kind = {"redis": redis.one_server, "cluster": redis.cluster}[backend]
            return running.enter_context(kind(tmp_path_factory.mktemp(backend), *settings))

        yield start


@pytest.fixture(scope="session")
def shared_redis(start_redis):
    return functools.cache(start_redis)


@pytest.fixture
def empty_redis(shared_redis):
    """From a backend's name to its servers, emptied. Settings that the test changes are put back."""
    used = []

    def empty(backend="redis"):
        used.append(shared_redis(backend))
        return used[-1]

    yield empty
    for deployment in used:
        deployment.reset()


@pytest.fixture(params=BACKENDS)
def location(request, tmp_path):
    """What ``--store`` takes, for an empty store of each backend."""
    return str(tmp_path) if request.param == "sqlite" else request.getfixturevalue("empty_redis")(request.param).url


@pytest.fixture(scope="session")
def server(request, tmp_path_factory):
    if (backend := request.config.getoption("--store")) == "sqlite":
        process = ServerProcess(tmp_path_factory.mktemp("store"))
    else:
        process = ServerProcess(request.getfixturevalue("start_redis")(backend).url)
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
def closed_port():
    """It refuses connections until it is served."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture(params=[False, True], ids=["plain", "streamed"])
def stream(request):
    return request.param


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
