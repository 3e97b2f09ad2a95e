"""`rollstitch serve`. Its flags are derived from `Settings`, so a new setting needs no change here.

Flags reach `Settings` as text, just as variables do, so one validator judges both.
"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Annotated, Any, get_args, get_origin

import typer

from rollstitch.cli.terminal import fail

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

METAVARS: dict[object, str] = {int: "INTEGER", float: "NUMBER"}


def serve(context: typer.Context) -> None:
    """Run the service."""
    from rollstitch.server.settings import Settings

    def start(**flags: Any) -> None:
        """Run the service. A flag wins over its variable."""
        _start({name: value for name, value in flags.items() if value is not None})

    parameters = [_parameter(name, field) for name, field in Settings.model_fields.items()]
    vars(start)["__signature__"] = inspect.Signature(parameters)
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown")
    command.command()(start)
    command(context.args, prog_name=context.command_path)


def _start(flags: dict[str, Any]) -> None:
    from pydantic import ValidationError
    from pydantic_settings import SettingsError

    from rollstitch.records.errors import RollstitchError
    from rollstitch.server import run
    from rollstitch.server.settings import Settings

    try:
        settings = Settings(**flags)
    except ValidationError as error:
        problem = error.errors()[0]
        names = [_flag(name) if name in flags else _variable(name) for name in map(str, problem["loc"][:1])]
        fail(": ".join([*names, problem["msg"]]))
    except SettingsError as error:
        fail(f'{error}; write a list in a variable as JSON, such as ["a", "b"]')
    try:
        run.serve(settings)
    except RollstitchError as error:
        fail(error.detail)


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = (field.annotation, *get_args(field.annotation))
    repeats = any(get_origin(kind) in (list, tuple, set, frozenset) for kind in kinds)
    default = field.get_default(call_default_factory=True)
    notes = ["Repeatable."] * repeats + [f"`{_variable(name)}`"]
    option = typer.Option(
        f"{_flag(name)}/--no-{_flag(name)[2:]}" if bool in kinds else _flag(name),
        help=" ".join([field.description or "", *notes]),
        metavar=None if bool in kinds else next((METAVARS[kind] for kind in kinds if kind in METAVARS), "TEXT"),
        show_default=False if default in (None, "", [], ()) else str(default),
    )
    parsed: Any = bool if bool in kinds else list[str] if repeats else str
    annotation = Annotated[parsed | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return "ROLLSTITCH_" + name.upper()
