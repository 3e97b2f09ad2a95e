"""First-fit decreasing, in O(n log n)."""

from collections.abc import Sequence


def pack(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Bins of indexes, each in ascending order and within ``budget``. No length may exceed the budget."""
    # A binary tree in a list: leaf i is bin i's room, and every other node is the most room below it.
    leaves = 1 << len(lengths).bit_length()
    room = [budget] * (2 * leaves)
    bins: dict[int, list[int]] = {}
    for index in sorted(range(len(lengths)), key=lambda index: lengths[index], reverse=True):
        length, node = lengths[index], 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < length)
        bins.setdefault(node, []).append(index)
        room[node] -= length
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return [sorted(indexes) for indexes in bins.values()]
