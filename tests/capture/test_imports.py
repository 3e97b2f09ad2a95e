"""The middleware runs in an engine's process, and the readers in the service's. Each loads only what it needs."""

import subprocess
import sys


def loaded_by(script):
    script += "; import sys; print(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_middleware_loads_no_side_feature_and_no_server():
    loaded = loaded_by(
        "from rollstitch.capture.middleware import CaptureMiddleware; CaptureMiddleware(None)._clients.of('run')"
    )
    assert "rollstitch.client" in loaded
    unwanted = {f"rollstitch.{name}" for name in ("chat", "evidence", "server", "service", "store", "cli")}
    assert not loaded & (unwanted | {"fastapi", "uvicorn", "apsw"})


def test_the_readers_load_no_client():
    assert not loaded_by("from rollstitch.capture.engines import read_reply") & {"rollstitch.client", "aiohttp"}
