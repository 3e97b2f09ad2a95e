"""A side feature is loaded on first use, and deleting its folder deletes it and nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import rollstitch as package

SEAL = """
import sys
from rollstitch import Client

with Client(sys.argv[1]) as client:
    tokens = {"prompt_token_ids": [1], "generation_token_ids": [2], "generation_log_probs": [-0.5]}
    client.push({"rollout_id": "r", "model_call_id": "a", **tokens})
    print(client.seal("r").samples[0].token_ids)
"""
ASKED = {"chat": ("rollout-examples", {}), "evidence": ("extract", {"cohort_label": "c", "stage": "s"})}


@pytest.mark.parametrize(("deleted", "kept"), [("chat", "evidence"), ("evidence", "chat")])
def test_all_else_works_without_a_feature_s_folder(deleted, kept, rollstitch, start_server, tmp_path):
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "copy" / "rollstitch")
    shutil.rmtree(copy / deleted)
    variables = {"PYTHONPATH": str(copy.parent)}
    url = start_server(tmp_path / "store", env=variables).url

    sealed = subprocess.run([sys.executable, "-c", SEAL, url], env=variables, capture_output=True, text=True)
    assert (sealed.stdout, sealed.stderr) == ("[1 2]\n", "")
    assert "r: trainable" in rollstitch("show", "r", "--url", url, "--run", "default", **variables).stdout

    listed, paths = (
        rollstitch("--help", **variables).stdout,
        httpx.get(f"{url}/openapi.json", timeout=60).json()["paths"],
    )
    for feature, status, exit_code in [(deleted, 404, 2), (kept, 200, 0)]:
        action, body = ASKED[feature]
        assert httpx.post(f"{url}/v1/{feature}/{action}", json=body, timeout=60).status_code == status
        assert rollstitch(feature, "--help", **variables).returncode == exit_code
        assert (f" {feature} " in listed) == (f"/v1/{feature}/{action}" in paths) == (feature == kept)


def test_a_feature_s_command_gets_its_arguments_as_they_were_typed(rollstitch, tmp_path):
    (tmp_path / "-dashed.jsonl").write_text('{"turns": [{"role": "user", "content": "Hello"}]}')
    assert "Hello" in rollstitch("chat", "prefix", "--raw", "--", "-dashed.jsonl").stdout
    assert "rollstitch chat prefix" in rollstitch("chat", "prefix", "--help").stdout
