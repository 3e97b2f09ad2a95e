import pytest

from tests.capture.apis.agents import MessagesAgent, ResponsesAgent, agent_of
from tests.capture.support import post, with_middleware


@pytest.fixture(params=[MessagesAgent, ResponsesAgent], ids=["messages", "responses"])
def kind(request):
    return request.param


@pytest.fixture
async def url(engine, server):
    async with with_middleware(engine, server) as url:
        yield url


@pytest.fixture
async def agent(kind, client, url, stream):
    async with agent_of(kind, client, url, stream) as agent:
        yield agent


@pytest.fixture
def ask(kind, client, url):
    """Without an SDK."""
    root = client.base_url(url, "r", sdk="anthropic")
    return lambda path="", **fields: post(root + kind.path + path, kind.minimal | fields)
