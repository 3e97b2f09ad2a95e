"""The `rollstitch` command. Each subcommand imports what it needs when it runs, so that `--help` starts fast."""

import typer

from rollstitch.chat.cli import chat
from rollstitch.cli.demo import demo
from rollstitch.cli.proxy import proxy
from rollstitch.cli.push import push
from rollstitch.cli.seal import seal
from rollstitch.cli.serve import serve
from rollstitch.cli.show import show
from rollstitch.evidence.cli import evidence

app = typer.Typer(
    help="Chain the exact tokens of model calls into trainable RL trajectories, or mask them and say why.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
_OWN_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
for server in (serve, proxy):
    app.command(add_help_option=False, context_settings=_OWN_FLAGS)(server)
for command in (push, seal, show, demo):
    app.command()(command)
app.add_typer(chat, name="chat")
app.add_typer(evidence, name="evidence")


def main() -> None:
    app(prog_name="rollstitch")
