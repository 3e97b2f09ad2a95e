"""Media spans, and captures whose routes say where they came from: row i is ``[[mark, i]]``."""

from tests.support import call


def routed(call_id, prompt, generation, mark, start=0, **fields):
    rows = [[[mark, position]] for position in range(start, len(prompt) + len(generation) - 1)]
    return call(call_id, prompt, generation, routed_experts=rows, routed_experts_start=start, **fields)


def marks(sample):
    """Whose row stands at each position; None if the sample has no routes."""
    if sample.routed_experts is None:
        return None
    assert sample.routed_experts[:, 0, 1].tolist() == list(range(len(sample.token_ids) - 1))
    return sample.routed_experts[:, 0, 0].tolist()


def image(offset, digest):
    return {"offset": offset, "length": 1, "digest": digest}
