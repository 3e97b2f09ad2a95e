"""The writer's part in a seal: it hands out a snapshot, and later commits the freeze together with its verdict."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from rollstitch.errors import Conflict
from rollstitch.ledger.head import Head, overridden
from rollstitch.ledger.ledger import Ledger
from rollstitch.records.requests import Facts, Mode, View, stated_facts
from rollstitch.service.rollout import Rollout
from rollstitch.service.writer import Operation
from rollstitch.store.protocol import Key


class Snapshot(Struct, frozen=True):
    """A rollout at one instant, for a worker. An open one's head is as its seal will leave it."""

    key: Key
    epoch: int
    mark: object
    head: Head
    ledger: Ledger
    view: View
    is_dry_run: bool
    is_frozen: bool

    @property
    def is_first_view(self) -> bool:
        view, head = self.view, self.head
        is_same_models = set(view.train_models) == set(head.train_models)
        return is_same_models and (view.mode, sorted(set(view.require))) == (head.mode, head.require)

    @property
    def has_news(self) -> bool:
        """Whether its stored verdict is behind."""
        is_newly_damaged = self.ledger.corrupt and "store_corrupt" not in self.head.mask_codes
        return not self.is_dry_run and (self.head.is_stale or is_newly_damaged)


@dataclass(slots=True)
class Look(Operation[Snapshot]):
    view: View
    facts: Facts | None = None  # None only reads what is sealed
    is_dry_run: bool = False
    epoch: int = 0  # of the rollout that the caller means, if it has seen one
    freezes: bool = False  # at once, rather than with the verdict
    run_mode: Mode | None = None

    def checked(self, rollout: Rollout) -> tuple[Head, dict[str, Any]]:
        """The head, and its facts with the caller's. Raises whatever refuses them."""
        if rollout.head is None and self.facts is not None:
            head = Head(self.facts.attempt or 0, 0, earlier=[])
        else:
            rollout.existing().check_attempt(self.facts.attempt if self.facts else None)
            head = rollout.with_arrays()
        if self.epoch not in (0, rollout.epoch):  # these facts are not about whatever has the id now
            detail = "the rollout was reopened or deleted during this seal; seal the new one with its own facts"
            raise Conflict("wrong_attempt", detail)
        if self.facts is None and head.state == "open":
            detail = f"rollout {self.key.rollout_id} is not sealed; seal it, with dry_run to leave it open"
            raise Conflict("rollout_open", detail)
        stated = stated_facts(self.facts) if self.facts else {}
        return head, overridden(head.facts, stated) if self.is_dry_run else head.facts_with(stated)

    def apply(self, rollout: Rollout) -> Snapshot:
        head, facts = self.checked(rollout)
        view = head.view_for(self.view, self.run_mode)
        if self.is_dry_run:
            head = head.rehearsed(facts)
        elif head.state == "open":
            head = head.sealed(facts, view)
            if self.freezes:
                rollout.replace_head(head.but())
        else:
            head.sealed_keys = head.sealed_keys_with(facts)
            rollout.add_facts(facts)
            head = head.but()
        ledger = rollout.ledger.snapshot()
        return Snapshot(self.key, rollout.epoch, rollout.mark, head, ledger, view, self.is_dry_run, ledger.frozen)


class Published(Struct):
    epoch: int
    is_first: bool  # the rollout had no verdict before
    new_codes: list[str]


@dataclass(slots=True)
class Publish(Operation[Published | None]):
    """Stores a snapshot's judged head and public record. None, and nothing, if the rollout has changed since."""

    mark: object
    head: Head
    record: bytes
    mostly_writes = True
    reads_log = False

    def apply(self, rollout: Rollout) -> Published | None:
        if rollout.mark != self.mark:
            return None
        before = rollout.head or Head(0, 0)
        rollout.replace_head(self.head.but(step=before.step, ticket=before.ticket), self.record)
        new_codes = [code for code in self.head.mask_codes if code not in before.mask_codes]
        return Published(rollout.epoch, before.metrics is None, new_codes)
