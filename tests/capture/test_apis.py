"""An agent's API is a translation to the engine's chat, and needs nothing of the relay or of an engine."""

import pytest

from rollstitch.capture import apis
from rollstitch.capture.apis.chat import Chat
from rollstitch.capture.engines.dialect import CHAT
from tests.capture.fake_vllm import recorded
from tests.capture.support import post, proxy_of, serving
from tests.support import trained_tokens


class Lines(Chat):
    """Takes a question, and answers in numbered lines."""

    def __init__(self, path):
        super().__init__(CHAT)
        self.lines = 0

    async def request(self, asked, address, history):
        return {"model": "m", "messages": [{"role": "user", "content": asked["question"]}], "stream": asked["live"]}

    def reply(self, reply):
        return self._line(reply["choices"][0]["message"]["content"]) + self._line("END")

    def event(self, event):
        return self._line(event["choices"][0]["delta"].get("content") or "")

    def raw_event(self, data):
        return self._line("END")

    @staticmethod
    def error(error):
        return 418, {"why": error.code}

    def _line(self, text):
        self.lines += 1
        return f"{self.lines}:{text}\n".encode()


@pytest.mark.parametrize("live_streams", [True, False])
async def test_another_api_is_captured_as_a_chat(server, engine, client, run, monkeypatch, stream, live_streams):
    monkeypatch.setitem(apis.APIS, "/lines", Lines)
    async with serving(engine) as upstream, proxy_of(server, upstream, run=run, live_streams=live_streams) as url:
        request = {"question": "What is 2 + 3?", "live": stream}
        lines = (await post(f"{url}/rollouts/r/lines", request)).text.splitlines()
        assert trained_tokens(await client.seal("r")) == recorded("chat-eos")[1][0][0]
        refusal = await post(f"{url}/rollouts/r/lines", request)
    numbers, texts = zip(*(line.split(":") for line in lines), strict=True)
    assert ("".join(texts), list(map(int, numbers))) == ("2 + 3 = 5END", list(range(1, len(lines) + 1)))
    assert (refusal.status_code, refusal.json()) == (418, {"why": "rollout_sealed"})
