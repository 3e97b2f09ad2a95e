import re
from pathlib import Path

from tests.capture.fake_vllm import FakeVllm
from tests.capture.support import CHAT, captured, post, proxy_of, serving
from tests.service.wire import A, push, seal

RULES = Path(__file__).parents[2] / "deploy" / "alerts.yml"


async def test_every_metric_and_label_in_the_alert_rules_is_exported(http, server, client):
    await push(http, A)
    await seal(http)
    async with serving(FakeVllm()) as engine, proxy_of(server, engine) as proxy:
        await captured(client, proxy, CHAT, rollout_id="proxied")
        exported = (await http.get("/metrics")).text + (await post(f"{proxy}/metrics", method="GET")).text
    used = re.findall(r"(rollstitch_\w+)(?:{(\w+))?", RULES.read_text())
    assert len(used) >= 5
    for name, label in used:
        assert re.search(rf"^{name}{{.*\b{label}=" if label else rf"^{name}[ {{]", exported, re.MULTILINE), name
