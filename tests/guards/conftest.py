import httpx
import pytest

from tests.support import ServerProcess


@pytest.fixture(scope="module")
def module_server(request, tmp_path_factory):
    """One server for a file, started with that file's ``FLAGS``. Its log is at ``log_file``."""
    folder = tmp_path_factory.mktemp("guarded")
    with (folder / "log").open("w") as log:
        process = ServerProcess(folder / "store", *request.module.FLAGS, stderr=log)
    process.log_file = folder / "log"
    yield process
    process.kill()


@pytest.fixture
async def guarded(module_server, run):
    async with httpx.AsyncClient(base_url=module_server.url, params={"run": run}, timeout=60) as http:
        yield http
