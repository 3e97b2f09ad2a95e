"""`exclude` sets aside exactly the calls that it names, and counts them."""

import random

import pytest

from rollstitch import Invalid, assemble
from tests.assembly.verdicts import dispositions, in_any_order, reasons
from tests.support import call, trained_tokens

TITLED = [call("title", [50, 52], [51], model="small"), call("a", [1], [2], model="policy")]
PIECES = ["a", "b", "ab", "é", "ba"]


def decode(ids):
    return "".join(PIECES[token] if token < len(PIECES) else f"<{token}>" for token in ids)


def excluded(trajectory):
    found = {call_id for call_id, disposition in dispositions(trajectory).items() if disposition == "side_call"}
    assert trajectory.metrics.side_calls == len(found)
    return found


@pytest.mark.parametrize(
    "exclude",
    [{"call_ids": ["title"]}, {"models": ["small"]}, {"prompt_contains": [[50, 52]]}, {"prompt_contains": ["0><5"]}],
)
def test_a_title_masks_single_until_it_is_excluded(exclude):
    assert reasons(in_any_order(TITLED, decode=decode)) == {"multiple_roots"}
    trajectory = in_any_order(TITLED, exclude=exclude, decode=decode)
    assert (trained_tokens(trajectory), excluded(trajectory)) == ([2], {"title"})
    assert trajectory.metrics.delivered_fraction == 0.5


def test_a_match_may_straddle_the_place_where_prompts_part():
    records = [call("a", [1, 2, 3], [4]), call("b", [1, 2, 5, 6], [7]), call("c", [1, 2, 5, 8], [9])]
    assert excluded(in_any_order(records, exclude={"prompt_contains": [[2, 5, 8]]})) == {"c"}


@pytest.mark.parametrize("needle", [[2, 3], [1, 2]])
def test_a_match_that_ends_in_a_generation_excludes_only_the_calls_that_were_shown_it(needle):
    records = [call("a", [1], [2, 3]), call("b", [1, 2, 3, 4], [5])]
    assert excluded(in_any_order(records, exclude={"prompt_contains": [needle]})) == {"b"}


def test_ids_match_whole_and_not_by_their_bytes():
    assert excluded(assemble([call("a", [256, 0], [2])], exclude={"prompt_contains": [[1]]})) == set()


def test_the_filter_agrees_with_a_plain_search_of_every_prompt():
    sizes = set()
    for seed in range(150):
        rng, records, sequence = random.Random(seed), [], []
        for number in range(8):
            prompt = sequence[: rng.randint(0, len(sequence))] + rng.choices(range(5), k=rng.randint(1, 3))
            records.append(call(f"c{number}", prompt, generation := rng.choices(range(5), k=2)))
            sequence = prompt + generation
        ids, text = rng.choices(range(5), k=rng.randint(2, 3)), "".join(rng.choices("abé", k=rng.randint(2, 4)))
        expected = {
            record["model_call_id"]
            for record in records
            if bytes(ids) in bytes(record["prompt_token_ids"]) or text in decode(record["prompt_token_ids"])
        }
        rng.shuffle(records)
        assert excluded(assemble(records, exclude={"prompt_contains": [ids, text]}, decode=decode)) == expected, seed
        sizes.add(len(expected))
    assert len(sizes) > 5


def test_an_excluded_call_is_nobodys_parent_and_cannot_be_the_terminal():
    records, exclude = [call("a", [1], [2]), call("b", [1, 2, 3], [4])], {"call_ids": ["a"]}
    assert trained_tokens(in_any_order(records, exclude=exclude)) == [4]
    assert reasons(in_any_order(records, exclude=exclude, terminal_call_id="a")) == {"terminal_not_found"}


def test_excluding_every_call_masks():
    assert reasons(assemble(TITLED, exclude={"models": ["small", "policy"]})) == {"no_trainable_generation"}


@pytest.mark.parametrize(("needle", "message"), [("title", "needs a tokenizer"), ([], "is empty"), ("", "is empty")])
def test_a_filter_that_cannot_work_is_refused(needle, message):
    with pytest.raises(Invalid, match=message):
        assemble(TITLED, exclude={"prompt_contains": [needle]})
