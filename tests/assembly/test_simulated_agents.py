"""Promise 1 holds, in every mode, against what simulated agents really did. A failure names its seed."""

import functools
import random

import pytest

from rollstitch import assemble
from rollstitch.records.capture import read_record
from tests.assembly.exactness import assert_exact
from tests.assembly.simulation import Simulation, as_seen, expert_after
from tests.assembly.verdicts import MODES, answer, chains, dispositions, reasons

SEEDS = range(400)
VIEWS = [(mode, named) for mode in MODES for named in (True, False) if named or mode != "terminal"]

in_every_view = pytest.mark.parametrize(("mode", "named"), VIEWS)


@functools.cache
def simulations():
    return [Simulation(seed) for seed in SEEDS]


@functools.cache
def parsed(simulation):
    return [read_record(record) for record in simulation.records]


def assembled(simulation, records, mode, named):
    terminal = simulation.terminal.id if named else None
    return assemble(records, mode=mode, terminal_call_id=terminal, exclude=simulation.exclude)


@functools.cache
def outcomes(mode, named):
    return [(simulation, assembled(simulation, parsed(simulation), mode, named)) for simulation in simulations()]


def trained_calls(simulation, trajectory):
    """Traces each token with loss to the call that sampled it by its logprob alone, without trusting `turns`."""
    origins = {logprob: (call, index) for call in simulation.calls for index, logprob in enumerate(call.logprobs)}
    trained = []
    for sample in trajectory.samples:
        tokens = as_seen(sample)
        for position in sample.loss_mask.nonzero()[0]:
            call, index = origins.pop(float(sample.logprobs[position]))  # popped, so a second use fails
            assert tokens[: position + 1] == call.sequence[: len(call.prompt) + index + 1]
            if index == 0:
                trained.append(call)
    return trained


def delivered(mode, named, *, coincidences):
    """Each unmasked simulation, with the calls that train in it."""
    found = [
        (simulation, trained_calls(simulation, trajectory))
        for simulation, trajectory in outcomes(mode, named)
        if not trajectory.mask_sample and (coincidences or not simulation.has_coincidence)
    ]
    assert len(found) > len(SEEDS) / 6, "so much is masked that the check proves little"
    return found


def is_in_doubt(simulation, call, named):
    """The records hold a sign that the agent may have kept another reply to this prompt."""

    def branch(head):
        return [other for other in simulation.calls if other.can_train and head in other.lineage]

    for rival in simulation.calls:
        if rival is call or rival.request is not call.request or not rival.is_reply:
            continue
        was_scored = named and rival in (*simulation.terminal.lineage, simulation.terminal)
        came_last = simulation.timed and all(rival.finished_at > other.finished_at for other in branch(call))
        looks_as_kept = rival.can_train and (len(branch(rival)) > 1 or len(branch(call)) == 1)
        may_be_a_rerun = rival.can_train and call.parent is None and not simulation.timed
        if was_scored or came_last or looks_as_kept or may_be_a_rerun:
            return True
    return False


@in_every_view
def test_every_trained_token_has_its_own_context_and_logprob_once(mode, named):
    for simulation, trajectory in outcomes(mode, named):
        assert "unsafe_projection" not in reasons(trajectory), simulation.seed
        trained = [call.id for call in trained_calls(simulation, trajectory)]
        assert assert_exact(trajectory, simulation.full_records) == trained, simulation.seed
        reported = {call_id for call_id, found in dispositions(trajectory).items() if found == "trained"}
        assert reported == set(trained), simulation.seed


@in_every_view
def test_routes_are_whole_and_fit_their_prefix_and_a_trained_token_has_its_own_calls(mode, named):
    routed = [(run, sample) for run, each in outcomes(mode, named) if run.sends_routes for sample in each.samples]
    assert sum(bool(sample.media) for _, sample in routed) > 5
    for simulation, sample in routed:
        tokens, (experts, numbers) = as_seen(sample), sample.routed_experts[:, 0].T.tolist()
        assert experts == [expert_after(tokens[:length]) for length in range(1, len(tokens))], simulation.seed
        assert not any(simulation.calls[number].fate == "side_call" for number in numbers), simulation.seed
        for turn in sample.turns:
            senders = {simulation.calls[number].id for number in numbers[turn.start - 1 : turn.end - 1]}
            assert senders == {turn.model_call_id}, simulation.seed


@in_every_view
def test_exactly_the_side_calls_are_set_aside_and_counted_however_they_are_named(mode, named):
    for simulation, trajectory in outcomes(mode, named):
        found = {call_id for call_id, fate in dispositions(trajectory).items() if fate == "side_call"}
        assert (found, trajectory.metrics.side_calls) == (set(simulation.side_call_ids), len(found)), simulation.seed


def test_a_break_is_the_first_difference_between_its_two_calls():
    breaks = [(simulation, each) for simulation, trajectory in outcomes("forest", True) for each in trajectory.breaks]
    assert len({each.cause for _, each in breaks}) == 5
    for simulation, each in breaks:
        calls, at = {call.id: call for call in simulation.calls}, each.position
        prompt, nearest = calls[each.model_call_id].prompt, calls[each.nearest_call_id].sequence
        assert prompt[:at] == nearest[:at], simulation.seed
        assert prompt[at : at + 1] != [nearest[at]], simulation.seed


@in_every_view
def test_nothing_cancelled_flagged_ambiguous_or_incomplete_trains(mode, named):
    for simulation, trained in delivered(mode, named, coincidences=True):
        assert not simulation.shows_a_loss, simulation.seed
        assert all(call.can_train and len(simulation.possible_parents(call)) < 2 for call in trained), simulation.seed
        assert len({tuple(call.prompt) for call in trained}) == len(trained), simulation.seed


@pytest.mark.parametrize("mode", MODES)
def test_with_a_terminal_the_scored_history_trains_first_and_nothing_that_came_of_it(mode):
    for simulation, trained in delivered(mode, True, coincidences=False):
        scored = simulation.terminal.lineage
        assert trained[: len(scored)] == scored, simulation.seed
        beside = trained[len(scored) :]
        assert not any(scored[-1] in call.lineage for call in beside), simulation.seed
        assert mode in ("forest", "per_request") or not beside, simulation.seed


@in_every_view
def test_a_discarded_reply_trains_only_where_the_records_hold_no_sign_of_it(mode, named):
    """What is left: rolling back and stopping, untimed rollbacks, unflagged titles, branches with other prompts."""
    for simulation, trained in delivered(mode, named, coincidences=False):
        discarded = [call for call in trained if call.fate == "discarded"]
        assert not any(is_in_doubt(simulation, call, named) for call in discarded), simulation.seed


@pytest.mark.parametrize("mode", ["single", "forest", "per_request"])
def test_without_a_terminal_a_kept_reply_is_left_out_only_for_a_discarded_one_that_passes_for_it(mode):
    for simulation, trained in delivered(mode, False, coincidences=False):
        answered = {call.request for call in trained}
        for call in simulation.calls:
            if call.fate == "kept" and call.can_train and call not in trained:
                assert any(step.request in answered and step not in trained for step in call.lineage), simulation.seed


def test_a_complete_rollout_with_a_clear_path_to_its_terminal_is_never_masked():
    checked = 0
    for simulation, trajectory in outcomes("terminal", True):
        terminal = simulation.terminal
        is_clear = all(len(simulation.possible_parents(call)) < 2 for call in (*terminal.lineage, terminal))
        is_complete = terminal.captured and terminal.lineage and not simulation.shows_a_loss
        if is_clear and is_complete and not simulation.has_coincidence:
            assert reasons(trajectory) == set(), simulation.seed
            checked += 1
    assert checked > len(SEEDS) / 3


@pytest.mark.parametrize("named", [True, False])
def test_per_request_trains_the_calls_of_the_forest_in_its_order(named):
    for (simulation, forest), (_, each) in zip(outcomes("forest", named), outcomes("per_request", named), strict=True):
        assert chains(each) == [[call_id] for chain in chains(forest) for call_id in chain], simulation.seed


@in_every_view
def test_arrival_order_changes_nothing(mode, named):
    rng = random.Random(0)
    for simulation, trajectory in rng.sample(outcomes(mode, named), len(SEEDS) // 3):
        reordered = rng.sample(parsed(simulation), len(simulation.records))
        assert answer(assembled(simulation, reordered, mode, named)) == answer(trajectory), simulation.seed


def test_the_simulations_reach_every_verdict_and_disposition():
    trajectories = [trajectory for _, trajectory in outcomes("single", True)]
    assert set().union(*map(reasons, trajectories)) >= {
        *("ambiguous_parent", "unresolved_retry", "multiple_roots", "multiple_chains"),
        *("call_lost", "call_missing", "terminal_not_found", "no_trainable_generation"),
    }
    assert {found for trajectory in trajectories for found in dispositions(trajectory).values()} == {
        *("missing", "cancelled", "side_call", "empty"),
        *("abandoned_retry", "quarantined", "trained", "not_selected"),
    }
