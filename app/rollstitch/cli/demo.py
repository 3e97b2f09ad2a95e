"""`rollstitch demo`: the whole job on recorded rollouts, through a real server that is thrown away afterwards."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from rollstitch.cli.connection import connected
from rollstitch.cli.push import push_files, summary
from rollstitch.cli.terminal import fail
from rollstitch.cli.verdict import print_verdict

RECORDED = Path(__file__).with_name("recorded")
_LISTENING = "rollstitch is listening on "


def demo() -> None:
    """Start a temporary server, push recorded rollouts, seal them and print each verdict."""
    with _temporary_server() as url, connected(url, "demo") as client:
        totals = push_files(client, [RECORDED / "captures.jsonl"])
        typer.echo(f"Pushed recorded calls of SmolLM2-135M-Instruct, shuffled, to {url}: {summary(totals)}.")
        for rollout in json.loads((RECORDED / "rollouts.json").read_bytes()):
            typer.secho(f"\n# {rollout['story']} (mode {rollout['seal'].get('mode', 'single')})", dim=True)
            print_verdict(client.seal(rollout["rollout_id"], **rollout["seal"]))
    typer.echo("\nNext: `rollstitch serve`, then `rollstitch push FILE` and `rollstitch seal ROLLOUT_ID`.")


@contextmanager
def _temporary_server() -> Iterator[str]:
    # The settings of the user's own server must not reach this one.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith("ROLLSTITCH_")}
    with tempfile.TemporaryDirectory(prefix="rollstitch-demo-") as store:
        command = [sys.executable, "-P", "-m", "rollstitch", "serve", "--port", "0", "--store", store]
        command += ["--log-level", "warning"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
            try:
                listening = next((line for line in server.stdout or () if line.startswith(_LISTENING)), None)
                if listening is None:
                    fail("the demo's server did not start; its error is above")
                yield listening.removeprefix(_LISTENING).strip()
            finally:
                server.terminate()
