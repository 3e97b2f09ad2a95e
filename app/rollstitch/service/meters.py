"""The Prometheus metrics. A label holds a code or a route's template, never an id."""

from collections import Counter as Tally
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from rollstitch.ledger.head import Head

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Meters:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"rollstitch_{name}", text, labels, registry=registry)

        self.captures = counter(
            "captures", "Captures pushed, by outcome: accepted, duplicate or an error code.", "outcome"
        )
        self.events = counter("events", "Events pushed, by outcome.", "outcome")
        self.seals = counter("seals", "First seals, by outcome: trainable or masked.", "outcome")
        self.mask_reasons = counter("mask_reasons", "Sealed rollouts masked for each reason.", "reason")
        self.tokens_captured = counter("tokens_captured", "Generated tokens in accepted captures.")
        self.tokens_sealed = counter("tokens_sealed", "Generated tokens in rollouts at their first seal.")
        self.tokens_delivered = counter("tokens_delivered", "Generated tokens that first seals gave to train on.")
        self.requests = counter("requests", "HTTP requests, by route and status.", "route", "status")
        self.request_seconds = Histogram(
            "rollstitch_request_seconds",
            "Time to a reply's first byte.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.loop_lag = Histogram(
            "rollstitch_event_loop_lag_seconds", "How late the event loop wakes.", buckets=_SECONDS, registry=registry
        )
        self.queue_depth = Gauge("rollstitch_queue_depth", "Jobs waiting or running.", ["queue"], registry=registry)
        self.buffered_bytes = Gauge(
            "rollstitch_buffered_bytes", "Bytes of requests and replies in memory.", registry=registry
        )
        self.store_bytes = Gauge("rollstitch_store_bytes", "The size of the store.", registry=registry)
        self.count_seals([])

    def count_seals(self, heads: Iterable[Head]) -> None:
        """Of first seals, once they are judged."""
        totals = Tally[str]()
        for head in heads:
            totals.update(head.standing())
        self.seals.labels("masked").inc(totals["masked"])
        self.seals.labels("trainable").inc(totals["sealed"] - totals["masked"])
        self.tokens_sealed.inc(totals["tokens_sealed"])
        self.tokens_delivered.inc(totals["tokens_delivered"])
