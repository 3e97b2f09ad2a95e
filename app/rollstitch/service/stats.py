"""A run's counters, as totals and by the minute. It blocks, so it runs in worker threads."""

import time

from rollstitch.records.replies import Minute, RunStats
from rollstitch.store.protocol import Store

_FLOWS = ("calls", "sealed", "masked", "tokens_sealed", "tokens_delivered")
_TOTALS = ("open", "sealed", "retired", "masked", "tokens_sealed", "tokens_delivered")


def run_stats(store: Store, run: str, minutes: int) -> RunStats:
    now = int(time.time()) // 60
    totals, activity = store.totals(run), store.activity(run, now - minutes + 1)
    # Only changes in the number of open rollouts are kept, so it is worked back from the present.
    series, still_open = [], totals.get("open", 0)
    for minute in range(now, now - minutes, -1):
        series.append(Minute(minute * 60, still_open, *(activity.get((minute, name), 0) for name in _FLOWS)))
        still_open -= activity.get((minute, "open"), 0)
    reasons = {name.removeprefix("reason:"): count for name, count in totals.items() if name.startswith("reason:")}
    commonest_first = dict(sorted(reasons.items(), key=lambda reason: (-reason[1], reason[0])))
    return RunStats(run, commonest_first, series[::-1], *(totals.get(name, 0) for name in _TOTALS))
