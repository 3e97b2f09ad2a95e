"""Gym's own conformance suite, configuration and trajectory builder, against a running service."""

import asyncio
import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gym.support import Chat, assert_same_tokens, entry, gym, serve

# isort: split
import yaml
from nemo_gym.token_id_capture.conformance import run_conformance

from rollstitch import Invalid
from rollstitch.capture.nemo_gym import LineageStore, Sink, Source

DATA = Path(__file__).parents[1] / "data"
MANUAL = (Path(__file__).parents[2] / "docs" / "nemo-gym.md").read_text()


def snippets(language, url, run):
    found = re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)
    return [text.replace("http://127.0.0.1:8470", url).replace("exp-7", run) for text in found]


async def test_all_ten_conformance_checks_pass(connect):
    passed = await run_conformance(lambda: connect(Sink), lambda: connect(Source), lambda: connect(LineageStore))
    assert len(set(passed)) == 10


async def test_gym_loads_the_configuration_in_the_manual(server, run, source, client):
    (text,) = snippets("yaml", server.url, run)
    config = gym.TokenIdCaptureConfig.model_validate(yaml.safe_load(text))
    sink, store = config.build_sink(), config.build_lineage_store()
    assert store.is_process_shared()
    chat = Chat()
    assert [(await chat.turn(sink, store)).status for _ in range(2)] == ["root", "resolved"]
    for endpoint in (sink, store, sink, store):
        await endpoint.close()
    assert_same_tokens(await gym.trajectories_from_source("r", source), await client.seal("r"))


def test_the_python_in_the_manual_runs(server, run):
    for script in snippets("python", server.url, run):
        subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    ("kwargs", "error", "message"), [({"runn": "a"}, ValueError, "runn"), ({"run": "a b"}, Invalid, "run is 'a b'")]
)
def test_a_bad_argument_stops_gym_at_its_start(kwargs, error, message):
    block = {"enabled": True, "sink": "rollstitch.capture.nemo_gym:Sink", "allow_unresolved_continuations": True}
    config = gym.TokenIdCaptureConfig.model_validate({"token_id_capture": block | {"sink_kwargs": kwargs}})
    with pytest.raises(error, match=message):
        config.build_sink()


def test_endpoints_built_outside_a_loop_serve_one_loop_after_another(server, run):
    sink, source = Sink(server.url, run), Source(server.url, run)
    asyncio.run(sink.put(entry("a", [1], [2])))
    asyncio.run(sink.put(entry("b", [1, 2], [3])))
    assert len(asyncio.run(source.freeze("r")).entries) == 2
    asyncio.run(sink.close())
    asyncio.run(source.close())


_FORKED_WORKERS = """
import asyncio, multiprocessing, sys
from rollstitch.capture.nemo_gym import LineageStore, Sink
from tests.gym.support import Chat

sink, store, chat = Sink(*sys.argv[1:]), LineageStore(*sys.argv[1:]), Chat(delta_records=True)

def turn(chat):
    return asyncio.run(chat.turn(sink, store)).status, chat

for _ in range(2):
    _, chat = turn(chat)
for _ in range(3):
    with multiprocessing.get_context("fork").Pool(1) as worker:
        status, chat = worker.apply_async(turn, [chat]).get(30)
    print(status)
print(turn(chat)[0])
"""


async def test_each_turn_may_go_to_another_process(server, run, source, client):
    command = [sys.executable, "-c", _FORKED_WORKERS, server.url, run]
    output = await asyncio.to_thread(subprocess.check_output, command, cwd=DATA.parents[1], text=True, timeout=120)
    assert output.split() == ["resolved"] * 4
    trajectory = await client.seal("r")
    assert len(trajectory.samples[0].turns) == 6
    assert_same_tokens(await gym.trajectories_from_source("r", source), trajectory)


@pytest.mark.parametrize("delta_records", [False, True])
async def test_gym_rebuilds_the_tokens_that_the_seal_gives(sink, store, source, client, delta_records):
    chat = Chat(delta_records=delta_records)
    for _ in range(12):
        await chat.turn(sink, store)
    assert sum(each.prompt_is_delta for each in (await source.freeze("r")).entries) == 11 * delta_records
    built, trajectory = await gym.trajectories_from_source("r", source), await client.seal("r", reward=1.0)
    assert trajectory.samples[0].token_ids.tolist() == chat.tokens
    assert_same_tokens(built, trajectory)


async def replay(captures, sink, store, delta_records):
    """The recordings hold no requests, so each is made up: the chat whose tokens it extends, and one more message."""
    chats = {(): []}
    for capture in sorted(captures, key=lambda capture: capture["created_at"]):
        prompt = tuple(capture["prompt_token_ids"])
        known = max((tokens for tokens in chats if prompt[: len(tokens)] == tokens), key=len)
        request = [*chats[known], {"role": "user", "content": str(prompt[len(known) :])}]
        (reply,) = capture["output_items"]
        arrays = {name: capture[name] for name in ("prompt_token_ids", "generation_token_ids", "generation_log_probs")}
        response = {"id": capture["response_id"], "output": [reply | arrays]}
        await serve(sink, store, capture["rollout_id"], capture["model_call_id"], request, response, delta_records)
        chats[prompt + tuple(capture["generation_token_ids"])] = [*request, reply]


@pytest.mark.parametrize("delta_records", [False, True])
async def test_gym_and_the_seal_agree_on_the_recorded_rollouts(sink, store, source, client, delta_records):
    with gzip.open(DATA / "captures.jsonl.gz") as lines:
        captures = [json.loads(line) for line in lines]
    masked_by_gym, masked_by_seal = {}, {}
    for rollout_id, truth in json.loads((DATA / "truth.json").read_text()).items():
        await replay([each for each in captures if each["rollout_id"] == rollout_id], sink, store, delta_records)
        built, trajectory = await gym.trajectories_from_source(rollout_id, source), await client.seal(rollout_id)
        assert not built["metrics"].get("capture_incomplete")
        if built["mask_sample"]:
            masked_by_gym[rollout_id] = truth["kind"]
        if trajectory.mask_sample:
            masked_by_seal[rollout_id] = truth["kind"]
        if not built["mask_sample"]:
            assert_same_tokens(built, trajectory)

        terminal = truth["terminal_call_id"]
        built = await gym.trajectories_from_source(rollout_id, source, explicit_terminal_call_id=terminal)
        trajectory = await client.seal(rollout_id, terminal_call_id=terminal, mode="terminal", dry_run=True)
        assert_same_tokens(built, trajectory)
    assert masked_by_gym == masked_by_seal
    assert "clean" not in masked_by_gym.values()


async def test_model_servers_need_only_a_push_token_and_the_source_a_train_token(connect, start_server, tmp_path):
    push, train = "p" * 16, "t" * 16
    url = start_server(tmp_path, "--push-token", push, "--train-token", train).url
    sink, store, chat = connect(Sink, url, token=push), connect(LineageStore, url, token=push), Chat()
    assert [(await chat.turn(sink, store)).status for _ in range(2)] == ["root", "resolved"]
    source = connect(Source, url, token=train)
    built = await gym.trajectories_from_source("r", source)
    assert not built["mask_sample"]
    assert await source.drop("r", **built["_capture_snapshot"])
