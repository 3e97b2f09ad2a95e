"""Seeded choices. Each thing draws a lot from its own content, so neither its place nor the process matters."""

import numpy as np
from xxhash import xxh3_64_intdigest

from rollstitch.wire.arrays import Array


def lot(purpose: bytes, content: bytes, seed: int) -> int:
    """``purpose`` keeps choices about the same content independent."""
    return xxh3_64_intdigest(purpose + b"\0" + content, seed)


def held_out(lots: Array, fraction: float) -> Array:
    """Which belong to validation: the lowest ``fraction`` of the distinct lots, and at least one unless it is 0."""
    distinct = np.unique(lots)
    if not fraction or not len(distinct):
        return np.zeros(len(lots), bool)
    count = max(1, round(fraction * len(distinct)))
    chosen: Array = lots <= distinct[count - 1]
    return chosen
