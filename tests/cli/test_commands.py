import re
import socket

import pytest

from rollstitch.server.settings import Settings


def test_the_demo_gives_each_recording_its_verdict_and_leaves_nothing_behind(rollstitch, tmp_path):
    done = rollstitch("demo", TMPDIR=str(tmp_path), ROLLSTITCH_WORKERS="a setting of another server")
    assert (done.returncode, done.stderr) == (0, "")
    assert dict(re.findall(r"^(r\d+): .*\n  (\w+)", done.stdout, re.MULTILINE)) == {
        **dict.fromkeys(["r011", "r015", "r033", "r019", "r005"], "calls"),
        "r062": "unresolved_retry",
        "r039": "multiple_roots",
        "r017": "multiple_roots",
    }
    assert list(tmp_path.iterdir()) == []


def test_help_loads_no_heavy_library(rollstitch):
    loaded = set(re.findall(r"\| +(\w+)$", rollstitch("--help", PYTHONPROFILEIMPORTTIME="1").stderr, re.MULTILINE))
    assert "typer" in loaded
    assert not loaded & {"fastapi", "httpx", "numpy", "pydantic"}


def test_every_setting_is_a_flag_and_a_variable(rollstitch):
    shown = rollstitch("serve", "--help", COLUMNS="300").stdout
    for name in Settings.model_fields:
        assert f"--{name.replace('_', '-')} " in shown
        assert f"ROLLSTITCH_{name.upper()}" in shown


def test_a_flag_wins_over_its_variable(start_server, tmp_path):
    start_server(tmp_path / "flag", env={"ROLLSTITCH_STORE": str(tmp_path / "variable")})
    assert [path.name for path in tmp_path.iterdir()] == ["flag"]


@pytest.mark.parametrize(
    ("arguments", "variables", "named"),
    [
        (["serve", "--port", "high"], {}, "--port: "),
        (["serve"], {"ROLLSTITCH_PORT": "70000"}, "ROLLSTITCH_PORT: "),
        (["show", "absent"], {}, "absent"),
        (["show", "r", "--url", "localhost:8470"], {}, "write it like http://"),
        (["show", "r", "--run", "no spaces"], {}, "run is 'no spaces'"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(rollstitch, arguments, variables, named):
    done = rollstitch(*arguments, **variables)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert named in line


def test_a_port_in_use_is_one_line(rollstitch, server):
    (line,) = rollstitch("serve", "--port", server.port).stderr.splitlines()
    assert "choose another --host or --port" in line


def test_an_unreachable_server_is_one_line(rollstitch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        done = rollstitch("show", "r", "--url", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "is rollstitch serve running there?" in line
