"""A batch's groups must be whole, or its advantages would be measured against other baselines."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from rollstitch.errors import Invalid, shown
from rollstitch.training.advantages import GroupKey


class Member(NamedTuple):
    rollout_id: str
    group: GroupKey
    is_retired: bool


def require_whole_groups(members: Iterable[Member], size: int | None) -> None:
    groups: dict[GroupKey, list[Member]] = defaultdict(list)
    for member in members:
        groups[member.group].append(member)
    for key, group in groups.items():
        name = "the rollouts without a group_id" if key is None else f"{key[0]} {shown(key[1])}"
        if size not in (None, len(group)):
            raise Invalid(
                "partial_group", f"{name}: {len(group)} in the batch, but group_size is {size}; send whole groups"
            )
        retired = [member.rollout_id for member in group if member.is_retired]
        if 0 < len(retired) < len(group):
            raise Invalid(
                "partial_group",
                f"{name}: {retired[0]} is retired, so the others would get other advantages; retire a group whole",
            )
