"""What the commands write. Text from users and servers is never read as markup or as control codes."""

from typing import NoReturn

import typer


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def fail(message: str) -> NoReturn:
    """Ends the command with one line on stderr."""
    typer.echo(f"rollstitch: {printable(message)}", err=True)
    raise typer.Exit(2)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
