import shutil

import pytest

from tests.agents.coding_agents import AGENTS
from tests.agents.offline import has_only_loopback
from tests.agents.recipes import Shell


@pytest.fixture
def shell(tmp_path):
    if not has_only_loopback():
        pytest.skip("runs other people's agents, so it needs a network with only loopback; use .ci/run agents")
    if missing := [agent.program for agent in AGENTS if not shutil.which(agent.program)]:
        pytest.skip(f"needs {missing[0]}; .ci/run agents installs it")
    return Shell(tmp_path)
