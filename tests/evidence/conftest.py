import pytest

from tests.cli.conftest import rollstitch as rollstitch
from tests.evidence.small_store import fill


@pytest.fixture
async def evidence(client):
    await fill(client)
    return await client.extract_evidence("pilot", "rl", store_label="east")
