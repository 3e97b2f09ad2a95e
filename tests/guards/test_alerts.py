import re
from pathlib import Path

from tests.service.wire import A, push, seal

RULES = Path(__file__).parents[2] / "deploy" / "alerts.yml"


async def test_every_metric_and_label_in_the_alert_rules_is_exported(http):
    await push(http, A)
    await seal(http)
    exported = (await http.get("/metrics")).text
    used = re.findall(r"(rollstitch_\w+)(?:{(\w+))?", RULES.read_text())
    assert len(used) >= 5
    for name, label in used:
        assert re.search(rf"^{name}{{.*\b{label}=" if label else rf"^{name}[ {{]", exported, re.MULTILINE), name
