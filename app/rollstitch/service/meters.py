"""The Prometheus metrics. A label holds a code or a route's template, never an id."""

from collections.abc import Iterable
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from rollstitch.ledger.group import weight_versions
from rollstitch.ledger.head import Head
from rollstitch.ledger.step import StepCard
from rollstitch.records.steps import DropCause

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
        self.events = counter("events", "Events and annotations pushed, by outcome.", "outcome")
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
        self.groups = Gauge("rollstitch_groups", "Groups in the store's queues.", ["state"], registry=registry)
        self.groups_taken = counter("groups_taken", "Groups that steps took to train on.")
        self.groups_dropped = counter("groups_dropped", "Groups that steps passed over, by cause.", "cause")
        self.staleness = Histogram(
            "rollstitch_group_staleness",
            "Weight versions by which a group was behind its run when a step took it.",
            buckets=(0, 1, 2, 3, 4, 6, 8, 16, 32),
            registry=registry,
        )
        self.take_wait = Histogram(
            "rollstitch_take_wait_seconds",
            "How long a take waited for its groups, by outcome: taken or not_enough_groups.",
            ["outcome"],
            buckets=(0.01, 0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800),
            registry=registry,
        )
        self.count_seals([])
        for cause in get_args(DropCause):
            self.groups_dropped.labels(cause)

    def count_step(self, step: StepCard) -> None:
        self.take_wait.labels("taken").observe(step.waited_seconds)
        for pick in step.picks:
            if pick.cause:
                self.groups_dropped.labels(pick.cause).inc()
                continue
            self.groups_taken.inc()
            if (staleness := step.staleness_of(weight_versions(pick.members)[0])) is not None:
                self.staleness.observe(staleness)

    def count_seals(self, heads: Iterable[Head]) -> None:
        """Of first seals, once they are judged."""
        standings = [head.standing() for head in heads]
        masked = sum([each["masked"] for each in standings])
        self.seals.labels("masked").inc(masked)
        self.seals.labels("trainable").inc(len(standings) - masked)
        self.tokens_sealed.inc(sum([each["tokens_sealed"] for each in standings]))
        self.tokens_delivered.inc(sum([each["tokens_delivered"] for each in standings]))
