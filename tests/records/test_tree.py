"""The token tree against a set of prefixes."""

import random
import zlib
from itertools import takewhile
from operator import eq

import numpy as np
import pytest

from rollstitch.ledger.tree import TokenTree


def as_bytes(tokens):
    return np.array(tokens, "<i4").tobytes()


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_holds_each_distinct_prefix_once_and_reads_every_sequence_back(seed):
    rng, tree, prefixes, sequences, ends = random.Random(seed), TokenTree(), set(), [], []
    for number in range(40):
        base = rng.choice(sequences[-3:] or [[]])
        tokens = base[: rng.choice([len(base), rng.randint(0, len(base))])]
        tokens += rng.choices([0, 1, 256], k=rng.choice([1, 2, 5, 5, 5, 300]))
        data = as_bytes(tokens)
        own = {data[:size] for size in range(4, len(data) + 1, 4)}
        segment, known = tree.follow(tree.root, 0, data)
        assert known == len(own & prefixes)
        assert not known or sequences[int(segment.owner(known))][:known] == tokens[:known]
        ends.append(tree.insert(tree.root, 0, data, str(number)))
        sequences.append(tokens)
        prefixes |= own
    assert tree.size == 4 * len(prefixes)
    for tokens, end in zip(sequences, ends, strict=True):
        start, stop = sorted(rng.choices(range(len(tokens) + 1), k=2))
        assert end.read(0, len(tokens)) == as_bytes(tokens)
        assert end.read(start, stop) == as_bytes(tokens[start:stop])
        assert end.digest(stop) == zlib.crc32(as_bytes(tokens[:stop])) << 32 | zlib.adler32(as_bytes(tokens[:stop]))


def test_deep_paths_are_followed_rightly_in_any_order():
    rng = random.Random(3)
    history = [rng.randrange(3) for _ in range(120)]
    sequences = [[*history[:cut], 7, *rng.choices(range(3), k=3)] for cut in range(1, 120, 2)]
    tree, held = TokenTree(), []
    for tokens in sequences + [[*rng.choice(sequences)[: rng.randrange(120)], rng.randrange(9)] for _ in range(300)]:
        data = np.array(tokens, np.int32).tobytes()
        segment, known = tree.follow(tree.root, 0, data)
        assert known == max((len(list(takewhile(bool, map(eq, tokens, other)))) for other in held), default=0)
        assert tree.grow(segment, known, data[4 * known :], "").read(0, len(tokens)) == data
        held.append(tokens)
