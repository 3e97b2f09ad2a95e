"""What the commands write. Text from users and servers is never read as markup or as control codes."""

from typing import NoReturn

import typer


def command_group(summary: str | None = None) -> typer.Typer:
    return typer.Typer(
        help=summary,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
    )


def printable(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def fail(message: str) -> NoReturn:
    """Ends the command with one line on stderr."""
    typer.echo(f"rollstitch: {printable(message)}", err=True)
    raise typer.Exit(2)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
