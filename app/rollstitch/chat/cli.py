"""`rollstitch chat`: the functions behind `/v1/chat`, run here on files. Only `rollout-examples` needs a server."""

import gc
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from rollstitch.chat.files import ConversationFiles, pack_summary, rollout_summary
from rollstitch.chat.prepare import prepare as write_pack
from rollstitch.chat.render import END, START, Renderer
from rollstitch.chat.requests import Prefix, Preparation, Rendering
from rollstitch.chat.tokens import ExampleEncoder
from rollstitch.cli.connection import (
    DEFAULT_RUN,
    DEFAULT_URL,
    OnlyGroup,
    OnlyTask,
    Run,
    Since,
    Until,
    Url,
    connected,
    explained,
)
from rollstitch.cli.output import STDOUT, Output, whole_output
from rollstitch.cli.terminal import command_group, fail
from rollstitch.features import FEATURES
from rollstitch.records.validation import validated
from rollstitch.text.tokenizer import TextEncoder, Tokenizer
from rollstitch.wire import encoding

commands = command_group(FEATURES["chat"])

Files = Annotated[list[Path], typer.Argument(metavar="FILE...", help="JSON Lines, plain or gzip; `-` for stdin.")]
Keep = Annotated[int, typer.Option(help="How many messages stay in view.")]
DefaultSystem = Annotated[str | None, typer.Option(help="The system prompt of a conversation that has none.")]
ControlText = Annotated[str, typer.Option(help="`escape` or `keep` text that spells a control token, in text outputs.")]
TokenizerName = Annotated[str | None, typer.Option(help="A tokenizer.json, its folder or a Hub model.")]
Fraction = Annotated[float, typer.Option(help="The share that is held out.")]
Seed = Annotated[int, typer.Option(help="Fixes every random choice.")]
_ALLOCATIONS_A_COLLECTION = 200_000  # a batch holds many lists and no cycle, so collecting it is wasted


@commands.command()
def examples(
    files: Files,
    output: Output = STDOUT,
    keep_messages: Keep = 4,
    default_system: DefaultSystem = None,
    control_text: ControlText = "escape",
) -> None:
    """Write an example for each assistant turn, as JSON Lines."""
    flags = {"keep_messages": keep_messages, "default_system": default_system, "control_text": control_text}
    with explained(), whole_output(output, files) as stream, ExitStack() as cleanup:
        renderer = Renderer(validated(Rendering, flags))
        for conversation in ConversationFiles(files, cleanup):
            stream.writelines(encoding.dumps(example, encoding.NDJSON) for example in renderer.examples(conversation))


@commands.command()
def prefix(
    files: Files,
    output: Output = STDOUT,
    raw: Annotated[bool, typer.Option("--raw", help="Write the bare text of one conversation's prefix.")] = False,
    tokenizer: TokenizerName = None,
    keep_messages: Keep = 4,
    default_system: DefaultSystem = None,
    control_text: ControlText = "escape",
) -> None:
    """Write the prompt for each conversation's next turn, as JSON Lines. A tokenizer adds its token ids."""
    if raw and tokenizer:
        fail("--raw writes text alone; leave it or --tokenizer out")
    flags = {"keep_messages": keep_messages, "default_system": default_system, "control_text": control_text}
    with explained(), whole_output(output, files) as stream, ExitStack() as cleanup:
        rendering = validated(Rendering, flags)
        renderer, encoder = Renderer(rendering), None
        if tokenizer:
            encoder = ExampleEncoder(TextEncoder.of_trained(Tokenizer.load(tokenizer), [START, END]), rendering, 2**31)
        for index, conversation in enumerate(ConversationFiles(files, cleanup)):
            if raw and index:
                fail("--raw takes one conversation, and there are more; leave it out to get a line for each")
            found = Prefix(renderer.prefix(conversation), encoder.prefix(conversation) if encoder else None)
            stream.write(found.prefix.encode() if raw else encoding.dumps(found, encoding.NDJSON))


@commands.command()
def prepare(
    files: Files,
    output: Annotated[Path, typer.Option("--output", "-o", help="The pack's folder.")],
    tokenizer: TokenizerName = None,
    layout: Annotated[
        str, typer.Option(help="`adaptive`, `plain`, or `jsonl`, which needs no tokenizer.")
    ] = "adaptive",
    cap: Annotated[
        list[str] | None, typer.Option(metavar="SOURCE=N", help="Keep N conversations of a source. Repeatable.")
    ] = None,
    validation_fraction: Fraction = 0.02,
    seed: Seed = 1337,
    seq_len: Annotated[int, typer.Option(help="Tokens in a row.")] = 2048,
    sizes: Annotated[str, typer.Option(help="The sizes of thinking blocks, by commas.")] = "32,64,128",
    max_slots: Annotated[int, typer.Option(help="The most thinking blocks in a row.")] = 40,
    keep_messages: Keep = 4,
    default_system: DefaultSystem = None,
    control_text: ControlText = "escape",
) -> None:
    """Cap, split by document, tokenize and write a pack, then print its report."""
    flags = {
        "layout": layout,
        "caps": _caps(cap or []),
        "validation_fraction": validation_fraction,
        "seed": seed,
        "seq_len": seq_len,
        "sizes": [_count("--sizes", size, "32,64,128") for size in sizes.split(",")],
        "max_slots": max_slots,
        "keep_messages": keep_messages,
        "default_system": default_system,
        "control_text": control_text,
    }
    with explained(), ExitStack() as cleanup:
        preparation = validated(Preparation, flags)
        loaded = Tokenizer.load(tokenizer) if tokenizer and layout != "jsonl" else None
        reading = ConversationFiles(files, cleanup)
        gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
        report = write_pack(reading, output, preparation, loaded, reading.show_writing)
    typer.echo(pack_summary(report))


@commands.command()
def rollout_examples(
    output: Output = STDOUT,
    min_reward: Annotated[float | None, typer.Option(help="Leave out rollouts that earned less.")] = None,
    best_of_group: Annotated[bool, typer.Option("--best-of-group", help="Keep each group's best rollout.")] = False,
    text: Annotated[bool | None, typer.Option(help="Add text. By default, if the server has a tokenizer.")] = None,
    group_id: OnlyGroup = None,
    task_id: OnlyTask = None,
    since: Since = None,
    until: Until = None,
    validation_fraction: Fraction = 0.02,
    seed: Seed = 1337,
    url: Url = DEFAULT_URL,
    run: Run = DEFAULT_RUN,
) -> None:
    """Write an example for each trained turn of a run's sealed rollouts, as JSON Lines. The report goes to stderr."""
    with connected(url, run) as client, whole_output(output, []) as stream:
        reply = client.rollout_examples(
            lambda example: stream.write(encoding.dumps(example, encoding.NDJSON)),
            min_reward=min_reward,
            best_of_group=best_of_group,
            text=text,
            group_id=group_id,
            task_id=task_id,
            since=since,
            until=until,
            validation_fraction=validation_fraction,
            seed=seed,
        )
    typer.echo(rollout_summary(reply.report), err=True)


def _caps(flags: list[str]) -> dict[str, int]:
    caps: dict[str, int] = {}
    for flag in flags:
        source, _, count = flag.rpartition("=")
        if not source or source in caps:
            fail(f"--cap is {flag!r}; give each source once, like --cap wiki=1000")
        caps[source] = _count("--cap", count, "wiki=1000")
    return caps


def _count(flag: str, text: str, example: str) -> int:
    try:
        return int(text)
    except ValueError:
        fail(f"{flag} holds {text!r}, which is no whole number; write it like {flag} {example}")
