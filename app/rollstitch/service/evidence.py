"""Feeds a selection's public records to `extract`. It blocks, so it runs in a worker thread."""

from collections.abc import Iterator
from dataclasses import replace

from rollstitch.evidence.document import Evidence
from rollstitch.evidence.extraction import extract
from rollstitch.evidence.requests import Extraction
from rollstitch.records.replies import Summary
from rollstitch.records.requests import Selection
from rollstitch.service.catalog import pages, scan_for
from rollstitch.service.head import Head
from rollstitch.service.public import public_record, summary_of
from rollstitch.store.protocol import Key, Store


def public_records(store: Store, run: str, selection: Selection) -> Iterator[Summary]:
    """An open rollout has no stored record yet, so it comes as a summary."""
    for page in pages(store, replace(scan_for(run, selection), with_records=True)):
        for found in page:
            key, head = Key(run, found.rollout_id), Head.read(found.head)
            yield summary_of(key, head) if head.state == "open" else public_record(key, head, found.record)


def extract_run(store: Store, run: str, request: Extraction) -> Evidence:
    selection = Selection(**{name: value for name, value in request if name in Selection.model_fields})
    return extract(public_records(store, run, selection), store.store_id, run, **dict(request))
