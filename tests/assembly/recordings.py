"""The recorded rollouts in tests/data, and the verdict that each deserves given what its script did."""

import gzip
import json
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"
TRUTH = json.loads((DATA / "truth.json").read_bytes())
RECORDS = [json.loads(line) for line in gzip.decompress((DATA / "captures.jsonl.gz").read_bytes()).splitlines()]


def records_of(rollout_id):
    return [record for record in RECORDS if record["rollout_id"] == rollout_id]


def discarded_retries(rollout_id):
    return {other["model_call_id"] for other in TRUTH[rollout_id]["other_calls"] if other["role"] == "discarded_retry"}


def true_parents(rollout_id):
    """The parent of every call but the discarded retries."""
    truth = TRUTH[rollout_id]
    parents = {}
    for segment in truth.get("main_segments", [truth["main_call_ids"]]):
        parents |= zip(segment, [None, *segment], strict=False)
    # Each recorded drift lies in the previous reply, so the call still extends what that one extended.
    for drift in truth.get("all_drifts", []):
        parents[drift["model_call_id"]] = parents[drift["previous_call_id"]]
    others = [other for other in truth["other_calls"] if other["role"] != "discarded_retry"]
    return parents | {other["model_call_id"]: other.get("extends_call_id") for other in others}


def scored_chain(rollout_id):
    parents, chain = true_parents(rollout_id), [TRUTH[rollout_id]["terminal_call_id"]]
    while parents[chain[0]]:
        chain.insert(0, parents[chain[0]])
    return chain


def expected_reasons(rollout_id, mode, named):
    """The mask reasons in `single` or `terminal` mode, with the terminal `named` or not."""
    unresolved = {"unresolved_retry"} if TRUTH[rollout_id]["kind"] == "final_retry" and not named else set()
    if mode == "terminal":
        return set() if named else {"terminal_not_found"}
    parents = true_parents(rollout_id)
    roots = sum(parent is None for parent in parents.values())
    leaves = len(parents.keys() - parents.values())
    return unresolved | {
        code for code, hit in [("multiple_roots", roots > 1), ("multiple_chains", leaves > roots)] if hit
    }
