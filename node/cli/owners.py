"""The commands of a run's owner: `data prepare`, `init`, `inspect`, `launch` and `amend`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.display import show_rows, show_wrapped
from node.system.settings import DEFAULT_HOME, DEFAULT_WALLET_PATH, Target, WalletChoice
from node.system.signals import run_until_stopped
from protocol.base.errors import OperatorError

if TYPE_CHECKING:
    from node.owner.recipes.builder import SpecBuilder
    from protocol.training.data.shards import ShardIndex

data_app = typer.Typer(help="Work with training data.", no_args_is_help=True)

_SOURCE_HELP = (
    "A preset (demo, gpt-neo-125m, jais-256m, llama-1b, scaling-3b), a Hub model, a checkpoint's "
    "folder, or a config of transformers, Cerebras Model Zoo, Aleph Alpha Scaling or Flax shapes."
)


@data_app.command()
def prepare(
    sources: Annotated[
        list[str],
        typer.Argument(
            help="Files or folders of text, JSON Lines or Parquet, or a Hub dataset as "
            "hf://datasets/OWNER/NAME, perhaps followed by /FOLDER or /PATTERN."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The folder for the shards.")] = Path("data"),
    tokenizer: Annotated[str, typer.Option(help="A Hub model, a folder, or `bytes`.")] = "bytes",
    text_field: options.TextFieldOption = "text",
    encoding: options.EncodingOption = None,
    held_out: Annotated[
        float | None,
        typer.Option(help="The share of text to hold out; by default 0.05, up to about 4 MiB."),
    ] = None,
    shard_tokens: Annotated[int, typer.Option(min=2**10, max=2**29, help="Tokens in a shard.")] = 2
    ** 26,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Start afresh, replacing the folder's shards.")
    ] = False,
) -> None:
    """Turn text into token shards. Run it again to resume."""
    from node.owner.data import prepare as preparing
    from node.owner.data.formats import Reading
    from node.system.logs import set_up_logging

    set_up_logging()
    skipped: list[str] = []
    index = preparing.prepare(
        sources,
        out,
        tokenizer=tokenizer,
        reading=Reading(text_field, encoding),
        held_out_share=held_out,
        shard_tokens=shard_tokens,
        overwrite=overwrite,
        skipped=skipped,
    )
    _summarise(index, out, tokenizer, skipped)


def _summarise(index: "ShardIndex", out: Path, tokenizer: str, skipped: list[str]) -> None:
    from rich.filesize import decimal

    rows = {"Tokenizer": f"{tokenizer}, a vocabulary of {index.vocab_size:,}"}
    for label, shards in (("Train", index.train), ("Held out", index.held_out)):
        tokens, text = sum(s.tokens for s in shards), sum(s.text_bytes for s in shards)
        rows[label] = f"{tokens:,} tokens in {len(shards)} shard(s), from {decimal(text)} of text"
    if skipped:
        more = f" and {len(skipped) - 3:,} more" if len(skipped) > 3 else ""
        rows["Skipped"] = f"{', '.join(skipped[:3])}{more}: not text"
    show_rows(rows)
    show_wrapped(f"Prepared {out}. Name it as the run's data.path, or with `node init --data`.")


def init_command(
    source: Annotated[str, typer.Argument(help=_SOURCE_HELP)],
    out: Annotated[Path, typer.Option(help="Where to write the spec.")] = Path("run.yaml"),
    pretrained: Annotated[
        bool, typer.Option("--pretrained", help="Start from the source's weights.")
    ] = False,
    data: Annotated[Path | None, typer.Option(help="Text, or prepared shards.")] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="For --data that is text: a Hub model or a folder.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The run's name.")] = None,
    sequence_length: Annotated[int | None, typer.Option(help="Tokens in a sequence.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Sequences in an inner step.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The inner peak rate.")] = None,
    rounds: Annotated[int | None, typer.Option(help="The last round.")] = None,
    blocks_per_round: Annotated[
        int | None, typer.Option(help="A round's length; deadlines shrink with it.")
    ] = None,
    steps_per_round: Annotated[
        int, typer.Option(min=1, help="Turns a schedule's steps into rounds.")
    ] = 100,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any other key, as in roster.seats=32."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
) -> None:
    """Write a run spec from a preset, a model or another trainer's config."""
    from node.owner.recipes.builder import Choices, draft_spec, parse_assignment

    if out.exists() and not overwrite:
        raise OperatorError(f"{out} exists; choose another --out, or pass --overwrite")
    flags = {
        "name": name,
        "data.tokenizer": tokenizer,
        "rounds": rounds,
        "blocks_per_round": blocks_per_round,
        "inner.sequence_length": sequence_length,
        "inner.batch_size": batch_size,
        "inner.learning_rate": learning_rate,
    }
    values: dict[str, object] = {key: value for key, value in flags.items() if value is not None}
    values.update(map(parse_assignment, assignments or []))
    choices = Choices(values, pretrained, data, steps_per_round)
    _write_spec(draft_spec(source, choices, out.parent), source, out)


def _write_spec(builder: "SpecBuilder", source: str, out: Path) -> None:
    from node.owner.recipes.needs import Needs
    from node.owner.recipes.render import render
    from protocol.base.files import write_atomically

    recipe, size = builder.recipe, builder.architecture.size
    needs = Needs.of(builder.spec, size)
    try:
        write_atomically(out, render(builder, needs).encode())
    except OSError as error:
        raise OperatorError(f"cannot write {out}: {error.strerror}; choose another --out") from None
    carried = {key: f"={json.dumps(value)}" for key, value in recipe.carried.items()}
    rows = {
        "Source": f"{source}, {recipe.kind}",
        "Carried over": _by_section(key + value for key, value in carried.items()),
        "Ignored": _by_section(recipe.ignored),
        "Parameters": f"{size.parameters:,}",
    }
    show_rows({label: text for label, text in rows.items() if text} | needs.describe())
    for note in builder.notes:
        show_wrapped(note, "Note: ")
    show_wrapped(f"Wrote {out}. Try it with `node demo --run {out}`.")


def _by_section(entries: Iterable[str]) -> str:
    sections: dict[str, list[str]] = {}
    for entry in entries:
        section, rest = entry.split(".", 1) if "." in entry.split("=")[0] else ("", entry)
        sections.setdefault(section, []).append(rest)
    return "; ".join(
        f"{section}: {', '.join(keys)}".removeprefix(": ") for section, keys in sections.items()
    )


def inspect_command(
    source: Annotated[
        str, typer.Argument(help="A run spec, a training log, or whatever `node init` takes.")
    ],
    as_json: options.JsonOption = False,
) -> None:
    """Count a model's parameters, estimate what a run needs, or sum up a training log."""
    from node.owner.recipes.inspection import inspect

    found = inspect(source)
    if as_json:
        typer.echo(json.dumps(found.facts))
        return
    show_rows(found.rows)
    for note in found.notes:
        show_wrapped(note, "Note: ")
    if found.chart:
        typer.echo("\n".join(["", *found.chart]))


def launch_command(
    file: Annotated[Path, typer.Argument(help="The run spec.")],
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Check a run spec, sign it and publish it with round 0. With no chain named, on the devnet."""
    from node.owner.spec_file import load_spec
    from node.system.home import Home
    from node.system.logs import set_up_logging

    spec = load_spec(file)
    set_up_logging()

    from node.cli.backends import launch

    target, choice = Target(repo, network, netuid), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(launch(Home.open(home), spec, target, choice)))


def amend_command(
    from_round: Annotated[
        int | None, typer.Option(min=1, help="The first round to change; by default the earliest.")
    ] = None,
    coordinators: Annotated[
        str | None, typer.Option(metavar="HOTKEY,…", help="The coordinators, in order.")
    ] = None,
    schedule: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A run spec whose `schedule` to take.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="The run's last round.")] = None,
    min_version: Annotated[
        str | None, typer.Option(metavar="X.Y.Z", help="Older nodes stop, and say why.")
    ] = None,
    successor: Annotated[
        str | None, typer.Option(metavar="REPO", help="The run that nodes join after this one.")
    ] = None,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """As a run's owner, change it from a future round."""
    from node.owner.spec_file import load_spec
    from node.system.home import Home

    changes = {
        "coordinators": [each.strip() for each in coordinators.split(",")]
        if coordinators
        else None,
        "schedule": load_spec(schedule).schedule if schedule else None,
        "rounds": rounds,
        "min_version": min_version,
        "successor": successor,
    }
    if all(value is None for value in changes.values()):
        raise OperatorError("nothing to amend; `node amend --help` lists what can change")

    from node.cli.backends import amend

    target, choice = Target(repo, network), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(amend(Home.open(home), changes, from_round, target, choice)))
