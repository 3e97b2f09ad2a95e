import pytest


@pytest.fixture
async def connect(server, run):
    """Builds Gym endpoints over the test's run, and closes them."""
    built = []

    def connect(kind, url=server.url, **options):
        built.append(kind(url=url, run=run, **options))
        return built[-1]

    yield connect
    for endpoint in built:
        await endpoint.close()


@pytest.fixture
def sink(connect):
    from rollstitch.capture.nemo_gym import Sink

    return connect(Sink)


@pytest.fixture
def source(connect):
    from rollstitch.capture.nemo_gym import Source

    return connect(Source)


@pytest.fixture
def store(connect):
    from rollstitch.capture.nemo_gym import LineageStore

    return connect(LineageStore)
