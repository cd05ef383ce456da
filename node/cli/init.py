"""`node init`"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from node.owner.recipes.builder import SpecBuilder

_SOURCE_HELP = (
    "A preset (demo, gpt-neo-125m, jais-256m, llama-1b, scaling-3b), a Hub model, a checkpoint's "
    "folder, or a config of transformers, Cerebras Model Zoo, Aleph Alpha Scaling or Flax shapes."
)


def command(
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
    from protocol.base.errors import OperatorError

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
    _write(draft_spec(source, choices, out.parent), source, out)


def _write(draft: "SpecBuilder", source: str, out: Path) -> None:
    from node.cli.display import show_rows, show_wrapped
    from node.owner.recipes.needs import Needs
    from node.owner.recipes.render import render
    from protocol.base.errors import OperatorError
    from protocol.base.files import write_atomically

    recipe, size = draft.recipe, draft.architecture.size
    needs = Needs.of(draft.spec, size)
    try:
        write_atomically(out, render(draft, needs).encode())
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
    for note in draft.notes:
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
