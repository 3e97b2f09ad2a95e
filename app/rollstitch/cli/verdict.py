"""Prints whether a rollout trains and, if it does not, every reason."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import typer

from rollstitch.cli.breaks import headline
from rollstitch.cli.terminal import counted, printable

if TYPE_CHECKING:
    from rollstitch.records.replies import PublicRecord
    from rollstitch.records.trajectory import Trajectory

_MOST_LISTED = 5


def print_verdict(outcome: Trajectory | PublicRecord, err: bool = False, with_breaks: bool = True) -> None:
    if outcome.mask_sample:
        word, summary = typer.style("masked", fg="red", bold=True), ""
    else:
        word, summary = typer.style("trainable", fg="green", bold=True), _delivered(outcome)
        if outcome.ending not in (None, "completed"):
            summary += f", {outcome.ending}"
    reward = "" if outcome.reward is None else f", reward {outcome.reward:g}"
    typer.echo(f"{printable(outcome.rollout_id)}: {word}{summary}{reward}", err=err)
    lines = _reasons(outcome) if outcome.mask_sample else _dispositions(outcome)
    if outcome.mask_sample and with_breaks:
        lines += [f"break: {line}" for line in _first_few([headline(found) for found in outcome.breaks])]
    for line in lines:
        typer.echo(f"  {printable(line)}", err=err)


def _delivered(outcome: Trajectory | PublicRecord) -> str:
    if (metrics := outcome.metrics) is None:
        return ""
    return (
        f", {metrics.generated_tokens_delivered:,} of {counted(metrics.generated_tokens_captured, 'generated token')}"
    )


def _dispositions(outcome: Trajectory | PublicRecord) -> list[str]:
    counts = Counter(call.disposition for call in outcome.calls)
    return ["calls: " + ", ".join(f"{count:,} {disposition}" for disposition, count in counts.most_common())]


def _reasons(outcome: Trajectory | PublicRecord) -> list[str]:
    lines = []
    for reason in outcome.mask_reasons:
        calls = f" [{', '.join(_first_few(reason.call_ids))}]" if reason.call_ids else ""
        lines.append(f"{reason.code}{calls}: {reason.detail}")
    return lines


def _first_few(entries: list[str]) -> list[str]:
    left = len(entries) - _MOST_LISTED
    return entries if left <= 0 else [*entries[:_MOST_LISTED], f"and {left:,} more"]
