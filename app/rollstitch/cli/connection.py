"""What the client commands share: where the server is, and one line for each error that a user can cure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rollstitch.cli.terminal import fail

if TYPE_CHECKING:
    from rollstitch import Client

DEFAULT_URL = "http://127.0.0.1:8470"
DEFAULT_RUN = "default"
_RETRY_SECONDS = 3  # someone is waiting, and every command is safe to repeat
_PROMPT_MEMORY_MB = 32

Url = Annotated[str, typer.Option("--url", envvar="ROLLSTITCH_URL", help="The server.")]
Run = Annotated[str, typer.Option("--run", envvar="ROLLSTITCH_RUN", help="The run that the rollout ids belong to.")]
OnlyTask = Annotated[str | None, typer.Option(help="Only this task.")]
OnlyGroup = Annotated[str | None, typer.Option(help="Only this group.")]
Since = Annotated[float | None, typer.Option(help="Only rollouts opened since, in epoch seconds.")]
Until = Annotated[float | None, typer.Option(help="Only rollouts opened until then.")]


@contextmanager
def connected(url: str, run: str) -> Iterator[Client]:
    from pydantic import HttpUrl, ValidationError

    from rollstitch import Client

    try:
        HttpUrl(url)
    except ValidationError as error:
        fail(f"--url is {url!r}: {error.errors()[0]['msg']}; write it like {DEFAULT_URL}")
    with explained(), Client(url, run=run, retry_seconds=_RETRY_SECONDS, memory_mb=_PROMPT_MEMORY_MB) as client:
        yield client


@contextmanager
def explained() -> Iterator[None]:
    from rollstitch import RollstitchError

    try:
        yield
    except RollstitchError as error:
        fail(f"{error.detail} ({error.code})")
    except BrokenPipeError:
        raise  # `| head` is no error, and typer ends quietly on it
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
