import codecs
import gzip
import json

import pytest

from tests.support import call, codes, event, trained_tokens

FIRST, SECOND = call("a", [1], [2]), call("b", [1, 2, 3], [4])


def lines(*records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


async def test_files_as_people_save_them_read_as_clean_ones(rollstitch, client, tmp_path):
    forms = {
        "clean": lambda text: text,
        "crlf": lambda text: text.replace(b"\n", b"\r\n"),
        "blank": lambda text: b"\n" + text.replace(b"\n", b"\n  \n"),
        "bom": lambda text: codecs.BOM_UTF8 + text,
        "unended": bytes.rstrip,
        "gzip": gzip.compress,
    }
    for name, save in forms.items():
        (tmp_path / name).write_bytes(save(lines(FIRST | {"rollout_id": name}, SECOND | {"rollout_id": name})))
    done = rollstitch("push", *forms)
    assert (done.returncode, done.stdout, done.stderr) == (0, "12 accepted, 0 duplicates, 0 rejected\n", "")
    assert [trained_tokens(trajectory) for trajectory in await client.seal_batch(forms)] == [[2, 4]] * len(forms)


@pytest.mark.parametrize("save", [bytes, gzip.compress])
async def test_a_dash_reads_stdin(rollstitch, client, save):
    assert rollstitch("push", "-", stdin=save(lines(FIRST, SECOND))).returncode == 0
    assert trained_tokens(await client.seal("r")) == [2, 4]


async def test_each_rejection_names_its_line_and_the_good_records_are_kept(rollstitch, client, tmp_path):
    many = [call(f"c{turn}", [turn], [1], rollout_id="many") for turn in range(600)]
    misspelt = call("x", [1], [2], rollout_id="typo", **{"temprature[/b]\x1b": 1})
    (tmp_path / "in.jsonl").write_bytes(lines([FIRST, FIRST], FIRST) + b"\r\n" + lines(*many, misspelt, SECOND))
    done = rollstitch("push", "in.jsonl")
    assert (done.returncode, done.stdout) == (1, "602 accepted, 0 duplicates, 2 rejected\n")
    not_an_object, typo = done.stderr.splitlines()
    assert not_an_object.startswith("in.jsonl:1: it is a list; send an object")
    assert typo.startswith(r"in.jsonl:604: (typo/x): temprature[/b]\x1b is not a known field; did you mean temperature")
    assert trained_tokens(await client.seal("r")) == [2, 4]


async def test_a_line_cut_short_masks_its_rollout_until_it_is_resent(rollstitch, client):
    # Only the brace is gone, so what can be salvaged would pass for a whole record.
    done = rollstitch("push", "-", stdin=lines(FIRST, SECOND)[:-2])
    assert done.returncode == 1
    assert done.stderr.startswith("<stdin>:2: not valid UTF-8 JSON")
    assert codes(await client.seal("r", dry_run=True)) == ["call_refused"]
    assert rollstitch("push", "-", stdin=lines(FIRST, SECOND)).stdout == "1 accepted, 1 duplicates, 0 rejected\n"
    assert trained_tokens(await client.seal("r")) == [2, 4]


async def test_an_event_cut_short_is_not_obeyed(rollstitch, client):
    assert rollstitch("push", "-", stdin=lines(FIRST, SECOND, event("cancel", "b"))[:-2]).returncode == 1
    assert codes(await client.seal("r")) == ["call_refused"]


@pytest.mark.parametrize("damage", [lambda data: data.replace(b"[4]", b"[5]"), lambda data: data[:-12]])
async def test_a_damaged_gzip_file_pushes_nothing(rollstitch, client, tmp_path, damage):
    (tmp_path / "good.jsonl").write_bytes(lines(FIRST))
    (tmp_path / "bad.gz").write_bytes(damage(gzip.compress(lines(SECOND) * 600, compresslevel=0)))
    done = rollstitch("push", "good.jsonl", "bad.gz")
    assert done.returncode == 2
    assert done.stderr.startswith("rollstitch: bad.gz is a damaged gzip file")
    assert (await client.rollouts()).rollouts == []


async def test_a_missing_file_is_found_before_anything_is_pushed(rollstitch, client):
    done = rollstitch("push", "-", "absent.jsonl", stdin=lines(FIRST) * 600)
    assert (done.returncode, done.stderr) == (2, "rollstitch: absent.jsonl: No such file or directory\n")
    assert (await client.rollouts()).rollouts == []


GYM_CASES = {
    "whole": ({"intents": b"a\n", "state.json": b'{"incomplete": false}', "lock": b""}, []),
    "dangling": ({"intents": b"a\nb\n"}, ["call_missing"]),
    "named-loss": ({"incomplete": b"b\n"}, ["call_lost"]),
    "unnamed-loss": ({"incomplete": b"\n"}, ["call_lost"]),
    "flagged": ({"state.json": b'{"incomplete": true}'}, ["call_lost"]),
    "bad-state": ({"state.json": b'{"incompl'}, ["call_lost"]),
    "shortened": ({"state.json": b'{"indexed_size": 99999}'}, ["call_lost"]),
}


@pytest.mark.parametrize("paths", [".", "*.tokens.jsonl", "*"])
async def test_what_nemo_gym_holds_incomplete_is_masked(rollstitch, client, tmp_path, paths):
    for name, (parts, _) in GYM_CASES.items():
        for part, content in {"jsonl": lines(FIRST | {"rollout_id": name}), **parts}.items():
            (tmp_path / f"{name}.tokens.{part}").write_bytes(content)
    (tmp_path / "retired.tokens.state.json").write_text('{"retired": true, "incomplete": true}')
    done = rollstitch("push", *(["."] if paths == "." else [path.name for path in tmp_path.glob(paths)]))
    assert (done.returncode, done.stdout) == (0, "15 accepted, 0 duplicates, 0 rejected\n")
    verdicts = {trajectory.rollout_id: codes(trajectory) for trajectory in await client.seal_batch(GYM_CASES)}
    assert verdicts == {name: expected for name, (_, expected) in GYM_CASES.items()}


async def test_a_gym_line_without_ids_masks_the_rollout_that_its_file_names(rollstitch, client, tmp_path):
    (tmp_path / "r.tokens.jsonl").write_bytes(lines(FIRST) + b'{"continuation_con')
    assert rollstitch("push", ".").returncode == 1
    assert codes(await client.seal("r")) == ["call_lost"]


def test_a_folder_without_captures_is_an_error(rollstitch):
    done = rollstitch("push", ".")
    assert done.returncode == 2
    assert "holds no NeMo Gym captures" in done.stderr


def test_an_indented_document_is_one_rejection_that_names_the_cure(rollstitch):
    done = rollstitch("push", "-", stdin=json.dumps([FIRST, SECOND], indent=2).encode())
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert "write one record a line" in line
