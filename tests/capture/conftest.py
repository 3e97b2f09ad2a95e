import pytest

from rollstitch.capture.middleware import CaptureMiddleware
from tests.capture.fake_vllm import FakeVllm
from tests.capture.support import ProxyProcess, agent_at, listen, proxy_of, serving, url_of


@pytest.fixture
async def engine():
    return FakeVllm()


@pytest.fixture(scope="package")
def engine_listener():
    """One port for every test's engine, so that one proxy process serves them all."""
    with listen() as listener:
        yield listener


@pytest.fixture(scope="package")
def proxy_process(server, engine_listener):
    flags = ("--upstream", url_of(engine_listener), "--heads", "4")
    with ProxyProcess(server, *flags, env={"ROLLSTITCH_TOKEN": "service-secret"}) as process:
        yield process


@pytest.fixture
async def proxy(proxy_process, engine, engine_listener):
    async with serving(engine, engine_listener):
        yield proxy_process.url


@pytest.fixture(params=["middleware", "proxy"])
async def front(request, server, engine):
    """The URL that agents call. Both capture heads of 4, and have not met the engine before."""
    if request.param == "proxy":
        async with serving(engine) as upstream, proxy_of(server, upstream, heads=4) as url:
            yield url
    else:
        async with serving(CaptureMiddleware(engine, url=server.url, heads=4)) as url:
            yield url


@pytest.fixture
def rollout_url(front, run):
    return f"{front}/runs/{run}/rollouts/r"


@pytest.fixture
async def agent(front, client):
    async with agent_at(client.base_url(front, "r")) as agent:
        yield agent
