"""Promise 1, checked against full records: a token trains behind its own context, with its own logprob, once."""

import numpy as np


def assert_exact(trajectory, records):
    """Returns the ids of the calls that train, in the order delivered."""
    by_id = {record["model_call_id"]: record for record in records}
    trained = []
    for sample in trajectory.samples:
        tokens = sample.token_ids.tolist()
        loss_mask, logprobs = np.zeros(len(tokens), bool), np.zeros(len(tokens), np.float32)
        heads = {"ids": [], "logprobs": [], "counts": [0] * len(tokens)}
        for turn in sample.turns:
            record, span = by_id[turn.model_call_id], slice(turn.start, turn.end)
            assert tokens[: turn.start] == record["prompt_token_ids"]
            assert tokens[span] == record["generation_token_ids"]
            loss_mask[span], logprobs[span] = True, record["generation_log_probs"]
            if head := record.get("top_logprobs"):
                heads["ids"] += head["ids"]
                heads["logprobs"] += np.float32(head["logprobs"]).tolist()
                heads["counts"][span] = head["counts"]
            trained.append(turn.model_call_id)
        assert loss_mask[-1], "a sample ends with a token that trains"
        assert sample.loss_mask.tolist() == loss_mask.tolist()
        assert sample.logprobs.tolist() == logprobs.tolist()
        if heads["ids"]:
            assert {name: getattr(sample.top_logprobs, name).tolist() for name in heads} == heads
    assert len(trained) == len(set(trained))
    return trained
