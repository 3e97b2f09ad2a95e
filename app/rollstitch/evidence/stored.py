"""Feeds a selection's public records to the extraction. It blocks, so it runs in a worker thread."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from rollstitch.evidence.document import Evidence
from rollstitch.evidence.extraction import extract_stored
from rollstitch.evidence.reading import Record
from rollstitch.evidence.requests import Extraction
from rollstitch.ledger import rows
from rollstitch.ledger.head import Head
from rollstitch.records.requests import Selection
from rollstitch.service.queries import pages, scan_for
from rollstitch.store.protocol import Found, Store


def extract_run(store: Store, run: str, request: Extraction) -> Evidence:
    selection = Selection(**{name: value for name, value in request if name in Selection.model_fields})
    return extract_stored(map(_record, stored_records(store, run, selection)), store.store_id, run, request)


def stored_records(store: Store, run: str, selection: Selection) -> Iterator[Found]:
    return chain.from_iterable(pages(store, replace(scan_for(run, selection), with_records=True)))


def _record(found: Found) -> Record:
    head = Head.read(found.head)
    state, parts = "open" if head.is_stale else head.state, {}
    try:
        if state != "open":
            parts = rows.RECORD.named(rows.verified(found.record or b""))
            del parts["refusals"]
    except rows.Corrupt:
        head.mask_codes = ["store_corrupt"]
    return Record(found.rollout_id, state, head.attempt, head.mode, head.mask_codes, head.facts, head.ending, **parts)
