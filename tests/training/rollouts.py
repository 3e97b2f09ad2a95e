"""Small trajectories, made by real assembly."""

import numpy as np

from rollstitch import assemble
from tests.support import call

CHAT = [call("a", [1, 7], [2]), call("b", [1, 7, 2, 3], [4, 5])]
FORK = [call("a", [1], [2]), call("b", [1, 2, 3], [4]), call("c", [1, 2, 5, 8], [6])]
A, B = (record["generation_log_probs"] for record in CHAT)


def rollout(rollout_id, records, advantage=0.5, reward=1.0, **facts_and_view):
    trajectory = assemble([record | {"rollout_id": rollout_id} for record in records], reward=reward, **facts_and_view)
    trajectory.advantage = advantage
    return trajectory


def chat(rollout_id="chat", first=(), second=(), **options):
    return rollout(rollout_id, [CHAT[0] | dict(first), CHAT[1] | dict(second)], **options)


def fork(rollout_id="fork", **options):
    return rollout(rollout_id, FORK, mode="forest", **options)


def masked(rollout_id="masked"):
    return rollout(rollout_id, FORK)


def routed(rollout_id="routed", lowest=0):
    """A chat, and its [5, 1, 2] routes."""
    experts = lowest + np.arange(10).reshape(5, 1, 2)
    return chat(rollout_id, {"routed_experts": experts[:2]}, {"routed_experts": experts}), experts
