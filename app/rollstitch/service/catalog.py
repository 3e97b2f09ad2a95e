"""Pages through a run's rollouts. It blocks, so it runs in worker threads."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rollstitch.errors import Invalid, shown
from rollstitch.ledger.head import Head, label
from rollstitch.records.replies import RolloutPage
from rollstitch.records.requests import Listing, Selection
from rollstitch.service.public import summary_of
from rollstitch.store.protocol import Found, Key, Scan, Store

_CURSOR = re.compile(r"(\d{1,18})-([!-~]+)", re.ASCII)
_LABELS = ("state", "mask_reason", "masked", "group_id", "task_id")
PAGE = 500


def scan_for(run: str, selection: Selection, limit: int = PAGE) -> Scan:
    labels = [label(name, value) for name in _LABELS if (value := getattr(selection, name)) is not None]
    bounds = {"since": selection.since, "until": selection.until}
    times = {name: round(min(max(at, 0), 2**40) * 1e6) for name, at in bounds.items() if at is not None}
    return Scan(run, limit, labels, **times)  # type: ignore[arg-type]


def pages(store: Store, scan: Scan) -> Iterator[list[Found]]:
    while page := store.scan(scan):
        yield page
        scan = replace(scan, after=page[-1][:2])


def list_rollouts(store: Store, run: str, listing: Listing) -> RolloutPage:
    after = None
    if listing.after is not None:
        if not (parts := _CURSOR.fullmatch(listing.after)):
            raise Invalid("invalid_request", f"after is {shown(listing.after)}; pass the `next` of an earlier page")
        after = int(parts[1]), parts[2]
    scan = replace(scan_for(run, listing, listing.limit + 1), after=after, newest_first=listing.order == "newest")
    found = store.scan(scan)
    page = found[: listing.limit]
    summaries = [summary_of(Key(run, each.rollout_id), Head.read(each.head)) for each in page]
    return RolloutPage(summaries, f"{page[-1].opened}-{page[-1].rollout_id}" if len(found) > len(page) else None)
