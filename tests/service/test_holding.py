"""Counting towards a rollout's ceilings costs the same at any turn."""

from rollstitch.ledger.arrival import arrival_of
from rollstitch.records.capture import Capture
from rollstitch.records.settings import RunSettings
from rollstitch.service.holding import admit_under
from rollstitch.service.rollout import Rollout
from rollstitch.store.protocol import Key
from tests.support import call


class CountingDict(dict):
    reads = 0

    def get(self, key):
        self.reads += 1
        return super().get(key)


def test_no_call_walks_the_side_calls_before_it():
    rollout, settings, reads = Rollout(Key("run", "r")), RunSettings(max_total_tokens=100), []
    head = rollout.start(0)
    calls = rollout.ledger.calls = CountingDict()
    for turn in range(1, 51):
        calls.reads = 0
        side = call(f"s{turn}", range(2 * turn - 1), [2 * turn - 1], side_call=True)
        for record in side, call(f"c{turn}", [*range(2 * turn), 999], [999]):
            assert admit_under(settings, rollout, arrival_of(Capture(**record)))
        reads.append(calls.reads)
    assert reads[-1] == reads[2]
    assert head.spent == [50, sum(2 * turn + 2 for turn in range(1, 51))]
