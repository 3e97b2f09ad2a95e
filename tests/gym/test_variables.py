import pytest

from tests.gym.support import gym  # noqa: F401  (skips where there is no Gym)

# isort: split
from rollstitch.capture.nemo_gym import LineageStore, Sink, Source
from tests.support import call


@pytest.mark.parametrize("kind", [Sink, Source, LineageStore])
async def test_the_url_and_the_run_come_from_the_environment(monkeypatch, server, run, client, kind):
    await client.push(call("a", [1], [2]))
    monkeypatch.setenv("ROLLSTITCH_URL", server.url)
    monkeypatch.setenv("ROLLSTITCH_RUN", run)
    endpoint = kind()
    assert len((await endpoint._ask(endpoint._client.captures("r"))).records) == 1
    await endpoint.close()
