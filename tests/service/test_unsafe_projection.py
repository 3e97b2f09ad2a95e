"""A server whose projection goes wrong for one rollout masks that one, and delivers the rest of the batch."""

import os
import sys

from rollstitch import Client
from tests.support import call, codes, trained_tokens

SABOTAGE = """
from rollstitch.assembly import deliver

def damaged(*arguments, project=deliver.project):
    sample = project(*arguments)
    if sample.rollout_id == "bad" and len(sample.token_ids) > 2:
        sample.token_ids[0] += 1
    return sample

deliver.project = damaged
"""


def test_one_damaged_sample_masks_its_whole_rollout_and_no_other(start_server, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    server, names = (
        start_server(tmp_path / "store", env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}),
        ["first", "bad", "last"],
    )
    with Client(server.url) as client:
        for name in names:
            client.push_many([call("a", [1], [2], rollout_id=name), call("b", [1, 2, 3], [4], rollout_id=name)])
        trajectories = client.seal_batch(names, mode="per_request")
        assert [trained_tokens(each) for each in trajectories] == [[2, 4], [], [2, 4]]
        published = [codes(client.rollout(name)) for name in names]
        assert [codes(each) for each in trajectories] == published == [[], ["unsafe_projection"], []]
