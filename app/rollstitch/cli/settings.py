"""A command whose flags are derived from a settings model, so a new setting needs no change here.

Flags reach the model as text, just as variables do, so one validator judges both.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, get_args, get_origin

import typer

from rollstitch.cli.terminal import command_group, fail

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo
    from pydantic_settings import BaseSettings

Model = TypeVar("Model", bound="BaseSettings")
METAVARS: dict[object, str] = {int: "INTEGER", float: "NUMBER"}


def run_with_settings(
    context: typer.Context, model: type[Model], run: Callable[[Model], None], renamed: dict[str, str] | None = None
) -> None:
    """``renamed`` has the flags that are not named as their settings are."""
    from rollstitch.errors import RollstitchError

    flags = {name: "--" + name.replace("_", "-") for name in model.model_fields} | (renamed or {})

    def start(**values: Any) -> None:
        settings = _settings(model, {name: value for name, value in values.items() if value is not None}, flags)
        try:
            run(settings)
        except RollstitchError as error:
            fail(error.detail)

    parameters = [_parameter(name, flags[name], field) for name, field in model.model_fields.items()]
    start.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command = command_group()
    command.command(help=f"{context.command.help} A flag wins over its variable.")(start)
    command(context.args, prog_name=context.command_path)


def _settings(model: type[Model], given: dict[str, Any], flags: dict[str, str]) -> Model:
    from pydantic import ValidationError
    from pydantic_settings import SettingsError

    try:
        return model(**given)
    except ValidationError as error:
        problem = error.errors()[0]
        is_missing = problem["type"] == "missing"
        names = [
            flags[name] if name in given or is_missing else _variable(name) for name in map(str, problem["loc"][:1])
        ]
        fail(": ".join([*names, problem["msg"].removeprefix("Value error, ")]))
    except SettingsError as error:
        fail(f'{error}; write a list in a variable as JSON, such as ["a", "b"]')


def _parameter(name: str, flag: str, field: FieldInfo) -> inspect.Parameter:
    kinds = (field.annotation, *get_args(field.annotation))
    repeats = any(get_origin(kind) in (list, tuple, set, frozenset) for kind in kinds)
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    note = " Repeatable." if repeats else ""
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if bool in kinds else flag,
        help=f"{field.description or ''}{note} `{_variable(name)}`",
        metavar=None if bool in kinds else next((METAVARS[kind] for kind in kinds if kind in METAVARS), "TEXT"),
        show_default=False if default in (None, "", [], ()) else str(default),
    )
    parsed: Any = bool if bool in kinds else list[str] if repeats else str
    annotation = Annotated[parsed | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _variable(name: str) -> str:
    return "ROLLSTITCH_" + name.upper()
