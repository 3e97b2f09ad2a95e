"""The model that made the recordings gives each delivered token its delivered logprob.

Install the `model` extra and run `pytest -m model -s`; the model is downloaded on first use.
"""

import numpy as np
import pytest

from rollstitch import assemble
from tests.assembly.recordings import TRUTH, records_of

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def score():
    """A function from token ids to the logprob of each token after the first, given those before it."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)

    @torch.inference_mode()
    def score(token_ids):
        tokens = torch.tensor(token_ids, dtype=torch.long)
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        return logprobs.gather(1, tokens[1:, None])[:, 0].numpy()

    return score


@pytest.mark.parametrize("mode", ["terminal", "forest"])
def test_teacher_forcing_reproduces_the_delivered_logprobs(score, mode):
    differences = []
    for rollout_id, truth in TRUTH.items():
        trajectory = assemble(records_of(rollout_id), mode=mode, terminal_call_id=truth["terminal_call_id"])
        assert trajectory.samples, rollout_id
        for sample in trajectory.samples:
            differences.append(np.abs(score(sample.token_ids) - sample.logprobs[1:])[sample.loss_mask[1:]])
    by_token = np.concatenate(differences)
    print(f"\n{mode}: {len(differences)} samples, {by_token.size} tokens, largest difference {by_token.max():.1e}")
    assert by_token.max() < 1e-3
