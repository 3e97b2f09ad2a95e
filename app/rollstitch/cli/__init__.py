"""The `rollstitch` command. Each subcommand imports what it needs when it runs, so that `--help` starts fast."""

import typer

from rollstitch.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(serve)


@app.callback()
def describe() -> None:
    """Chain the exact tokens of model calls into trainable RL trajectories, or mask them and say why."""


def main() -> None:
    app(prog_name="rollstitch")
