import os
import subprocess
import sys

import pytest


@pytest.fixture
def rollstitch(server, run, tmp_path):
    """Runs the real command in a scratch folder, against the test server and a fresh run."""

    def command(*arguments, stdin=b"", **variables):
        environment = os.environ | {"ROLLSTITCH_URL": server.url, "ROLLSTITCH_RUN": run} | variables
        done = subprocess.run(
            [sys.executable, "-m", "rollstitch", *map(str, arguments)],
            input=stdin,
            capture_output=True,
            cwd=tmp_path,
            env=environment,
            timeout=120,
        )
        return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())

    return command
