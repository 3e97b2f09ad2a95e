"""A break names where a call stops following the call that it most resembles, whatever the arrival order."""

import pytest

from tests.assembly.exactness import assert_exact
from tests.assembly.recordings import TRUTH, discarded_retries, records_of
from tests.assembly.routing import image
from tests.assembly.verdicts import chains, in_any_order, plain, reasons
from tests.support import call

timed_or_not = pytest.mark.parametrize("timed", [True, False])


def recorded(rollout_id, timed):
    return [record if timed else record | {"created_at": None} for record in records_of(rollout_id)]


def of_kind(*kinds):
    found = [rollout_id for rollout_id, truth in TRUTH.items() if truth["kind"] in kinds]
    assert found
    return found


def places(trajectory):
    return [(each.model_call_id, each.nearest_call_id, each.position, each.region) for each in trajectory.breaks]


@timed_or_not
def test_each_recorded_drift_is_reported_where_it_happened_and_nothing_else_is(timed):
    drifts = 0
    for rollout_id in of_kind("rerendered", "clean", "mid_retry", "final_retry"):
        expected = [
            (drift["model_call_id"], drift["previous_call_id"], drift["position"], "generation")
            for drift in TRUTH[rollout_id].get("all_drifts", [])
        ]
        assert places(in_any_order(recorded(rollout_id, timed), mode="forest")) == expected, rollout_id
        drifts += len(expected)
    assert drifts == 5


@timed_or_not
@pytest.mark.parametrize("mode", ["forest", "per_request"])
def test_with_titles_excluded_a_recorded_forest_delivers_everything_else(mode, timed):
    for rollout_id in of_kind("title_call", "compaction", "subagent", "mid_retry"):
        truth, records = TRUTH[rollout_id], recorded(rollout_id, timed)
        titles = [other["model_call_id"] for other in truth["other_calls"] if other["role"] == "title"]
        facts = {"terminal_call_id": truth["terminal_call_id"], "exclude": {"call_ids": titles}}
        trajectory = in_any_order(records, mode=mode, **facts)
        kept = {record["model_call_id"] for record in records} - {*titles, *discarded_retries(rollout_id)}
        assert set(assert_exact(trajectory, records)) == kept, rollout_id
        assert trajectory.metrics.side_calls == len(titles)
        assert not (titles and trajectory.breaks)


def test_stripped_reasoning_is_a_break_at_its_first_token():
    trajectory = in_any_order([call("a", [1], [90, 2]), call("b", [1, 2, 3], [4])], mode="forest")
    assert plain(trajectory.breaks) == [
        {
            "model_call_id": "b",
            "nearest_call_id": "a",
            "position": 1,
            "region": "generation",
            "expected": [90, 2],
            "found": [2, 3],
            "before": [1],
            "cause": "generation_removed",
            "text": None,
        }
    ]


@pytest.mark.parametrize(
    ("prompt", "position", "region", "cause"),
    [
        ([1, 2, 3, 4, 8, 9, 6, 7], 4, "generation", "generation_changed"),
        ([1, 2, 3, 4], 4, "generation", "generation_removed"),
        ([1, 8, 3, 4, 5, 6, 7], 1, "prompt", "prompt_edited"),
        ([1, 50, 51, 52], 1, "prompt", "unrelated_prompt"),
        ([50, 51, 52, 53], 0, "prompt", "unrelated_prompt"),
    ],
)
def test_a_masked_rollout_says_where_it_broke_and_the_likely_cause(prompt, position, region, cause):
    trajectory = in_any_order([call("a", [1, 2, 3], [4, 5, 6]), call("b", prompt, [20])])
    assert reasons(trajectory) == {"multiple_roots"}
    assert places(trajectory) == [("b", "a", position, region)]
    assert trajectory.breaks[0].cause == cause


def test_times_show_that_a_shorter_prompt_is_the_one_that_broke():
    records = [call("a", [1, 2, 3, 4], [5], created_at=1.0), call("b", [1, 9], [6], created_at=2.0)]
    assert places(in_any_order(records)) == [("b", "a", 1, "prompt")]


def test_a_fork_at_the_end_of_a_reply_is_no_break():
    records = [call("a", [1], [2]), call("b", [1, 2, 3], [4]), call("c", [1, 2, 5], [6])]
    assert in_any_order(records, mode="forest").breaks == []


def test_equal_ids_under_another_image_do_not_chain():
    records = [call("a", [1, 99], [2], media=[image(1, "A")]), call("b", [1, 99, 2, 3], [4], media=[image(1, "B")])]
    assert reasons(in_any_order(records)) == {"multiple_roots"}
    trajectory = in_any_order(records, mode="forest")
    assert chains(trajectory) == [["a"], ["b"]]
    assert [sample.media for sample in trajectory.samples] == [[image(1, "A")], [image(1, "B")]]
    assert places(trajectory) == [("b", "a", 1, "prompt")]
    assert trajectory.breaks[0].cause == "media_changed"


def test_two_chats_that_differ_only_in_their_image_break_once():
    records = [
        call(f"{name}{turn}", prompt, [reply], media=[image(1, name)])
        for name in "ab"
        for turn, (prompt, reply) in enumerate([([1, 99], 2), ([1, 99, 2, 3], 4)])
    ]
    trajectory = in_any_order(records, mode="forest")
    assert chains(trajectory) == [["a0", "a1"], ["b0", "b1"]]
    assert places(trajectory) == [("b0", "a0", 1, "prompt")]
