"""The root-to-leaf chains that are left once retries and the terminal's descendants are gone."""

from collections.abc import Collection
from operator import attrgetter

from msgspec import Struct

from rollstitch.assembly.link import Forest
from rollstitch.ledger.log import Call

_BY_ID = attrgetter("id")


class Chains(Struct):
    roots: list[Call]
    # Each chain's calls that no earlier chain holds. So a shared call is in one list, and the last of each is a leaf.
    owned: list[list[Call]]


def chains_of(forest: Forest, dropped: Collection[Call], terminal: Call | None) -> Chains:
    """The terminal's chain first, then the others by their call ids from the root."""
    if not forest.calls:
        return Chains([], [])
    path = forest.path_to(terminal or forest.calls[-1])
    if len(path) == len(forest.calls) and not dropped:  # an unbroken rollout
        return Chains(path[:1], [path])
    children: dict[Call | None, list[Call]] = {}
    for call in forest.calls:
        if call not in dropped:
            children.setdefault(forest.parent.get(call), []).append(call)
    roots = children.get(None, [])
    scored = path if terminal else []
    owned = [scored] if scored else []
    taken = set(scored)
    chain: list[Call] = []
    stack = sorted(roots, key=_BY_ID, reverse=True)
    while stack:
        call = stack.pop()
        if call not in taken:
            chain.append(call)
        if call is terminal:
            continue
        if following := children.get(call):
            stack += sorted(following, key=_BY_ID, reverse=True) if len(following) > 1 else following
        else:
            owned.append(chain)
            chain = []
    return Chains(roots, owned)
