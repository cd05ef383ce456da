"""The commands that write a run spec: `plan` and `init`. Both go through the planner."""

import json
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.display import show_rows, show_wrapped
from node.owner.planning.hardware import LINK, MINERS, VALIDATOR_LINK, find_card
from protocol.base.errors import OperatorError

if TYPE_CHECKING:
    from node.owner.planning.builder import SpecBuilder

Source = Annotated[
    str,
    typer.Argument(
        help="A preset (demo, gpt-neo-125m, jais-256m, llama-1b, scaling-3b), a Hub model, a "
        "checkpoint's folder, or a config of transformers, Cerebras Model Zoo, Aleph Alpha Scaling "
        "or Flax shapes."
    ),
]
Pretrained = Annotated[bool, typer.Option("--pretrained", help="Start from the source's weights.")]
Lora = Annotated[
    int | None,
    typer.Option(metavar="RANK", help="With --pretrained, train only LoRA adapters of this rank."),
]
Data = Annotated[Path | None, typer.Option(help="Text, chats, or prepared shards.")]
Tokenizer = Annotated[
    str | None, typer.Option(help="For --data that is text: a Hub model or a folder.")
]
Name = Annotated[str | None, typer.Option(help="The run's name.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any other key, as in roster.seats=32."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the file.")]

_STEPS_PER_ROUND = 100
_DEMO_NODES = 4
_DEMO_BYTES = 16 * 2**30


def plan_command(
    source: Source,
    miners: Annotated[
        int | None, typer.Option(help=f"How many; {MINERS} by default, or 2 to tune on chats.")
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="Their card, as in h100, a100, rtx4090 or cpu.")
    ] = None,
    link: Annotated[float, typer.Option(help="A miner's Mbit/s, each way.")] = LINK,
    tokens: Annotated[
        str | None,
        typer.Option(help="The budget, as in 100e9 or 100B; by default 20 for each parameter."),
    ] = None,
    validator_link: Annotated[float, typer.Option(help="A validator's Mbit/s.")] = VALIDATOR_LINK,
    traffic: Annotated[
        float | None, typer.Option(help="The most GB that a miner sends in a day; slows the syncs.")
    ] = None,
    gpus_per_miner: Annotated[int, typer.Option(help="With several, a miner shards.")] = 1,
    host_memory: Annotated[
        float | None, typer.Option(help="GiB in a miner's machine; by default 256 for each GPU.")
    ] = None,
    tokens_per_second: Annotated[
        str | None, typer.Option(help="One miner's speed, as `node bench` measures it.")
    ] = None,
    price: Annotated[float | None, typer.Option(help="Of one GPU for an hour.")] = None,
    pretrained: Pretrained = False,
    lora: Lora = None,
    data: Data = None,
    data_tokens: Annotated[
        str | None, typer.Option(help="The size of a corpus that is not prepared yet.")
    ] = None,
    tokenizer: Tokenizer = None,
    name: Name = None,
    assignments: Assignments = None,
    out: Annotated[
        Path | None, typer.Option(help="Where to write the spec; without it, nothing is written.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: options.JsonOption = False,
) -> None:
    """Plan a run for your miners and budget: its settings, days, traffic and cost."""
    from node.owner.planning.builder import Choices, draft_spec, lora_keys
    from node.owner.planning.fleet import Fleet
    from node.owner.planning.wording import check_range, parse_count

    def count(text: str | None, flag: str) -> float | None:
        return None if text is None else parse_count(text, flag)

    if out:
        _check_free(out, overwrite)
    check_range("--price", price or 0, 0, 1e9)
    values = _values({"name": name, "data.tokenizer": tokenizer} | lora_keys(lora), assignments)
    fleet = Fleet(
        miners=_seats(values) if miners is None else miners,
        card=None if gpu is None else find_card(gpu),
        link=link,
        validator_link=validator_link,
        gpus_per_miner=gpus_per_miner,
        tokens_per_second=count(tokens_per_second, "--tokens-per-second"),
        host_gib=host_memory,
        traffic=traffic,
    )
    choices = Choices(
        values,
        pretrained,
        data,
        fleet=fleet,
        tokens=count(tokens, "--tokens"),
        data_tokens=count(data_tokens, "--data-tokens"),
        guesses_miners=miners is None and "roster.seats" not in values,
    )
    draft = draft_spec(source, choices, out.parent if out else Path())
    if out:
        _write(draft, out)
    _show_plan(draft, source, price, as_json)
    if not as_json:
        show_wrapped(_next_step(draft, out) if out else "Add --out run.yaml to write the spec.")


def _show_plan(draft: "SpecBuilder", source: str, price: float | None, as_json: bool) -> None:
    from node.owner.planning import report
    from node.owner.planning.cautions import cautions
    from node.owner.planning.forecast import Forecast
    from node.owner.recipes.needs import describe_trainable

    plan = draft.plan
    forecast, warnings = Forecast.of(plan, draft.corpus, price), cautions(plan, draft.corpus)
    if as_json:
        facts = {"version": 1, **asdict(forecast), "basis": report.basis(plan)}
        facts |= {"notes": draft.notes, "warnings": warnings, "spec": plan.document}
        typer.echo(json.dumps(facts))
        return
    model = {"Model": f"{source}, {forecast.parameters:,} parameters"}
    model |= describe_trainable(plan.spec, plan.request.size)
    show_rows(model | report.outline(plan, forecast) | report.details(plan, forecast))
    _show_remarks(draft.notes, warnings)


def init_command(
    source: Source,
    out: Annotated[Path, typer.Option(help="Where to write the spec.")] = Path("run.yaml"),
    pretrained: Pretrained = False,
    lora: Lora = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    name: Name = None,
    sequence_length: Annotated[int | None, typer.Option(help="Tokens in a sequence.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Sequences in an inner step.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The inner peak rate.")] = None,
    rounds: Annotated[int | None, typer.Option(help="How many rounds are sealed.")] = None,
    blocks_per_round: Annotated[
        int | None, typer.Option(help="A round's length; deadlines shrink with it.")
    ] = None,
    steps_per_round: Annotated[
        int | None,
        typer.Option(min=1, help="Turns a schedule's steps into rounds; 100 for a file."),
    ] = None,
    assignments: Assignments = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a run spec from a preset, a model or another trainer's config."""
    from node.owner.planning.builder import Choices, draft_spec, lora_keys
    from node.owner.planning.fleet import Fleet
    from node.owner.recipes.readers import is_preset

    _check_free(out, overwrite)
    flags = {
        "name": name,
        "data.tokenizer": tokenizer,
        "rounds": rounds,
        "blocks_per_round": blocks_per_round,
        "inner.sequence_length": sequence_length,
        "inner.batch_size": batch_size,
        "inner.learning_rate": learning_rate,
    }
    values = _values(flags | lora_keys(lora), assignments)
    steps = steps_per_round or (None if is_preset(source) else _STEPS_PER_ROUND)
    fleet, guesses = Fleet(miners=_seats(values)), "roster.seats" not in values
    choices = Choices(values, pretrained, data, steps, fleet, guesses_miners=guesses)
    draft = draft_spec(source, choices, out.parent)
    if pretrained and not draft.weights:
        raise OperatorError(
            f"{source} has no weights; with --pretrained, name a Hub model or a checkpoint's "
            "folder, or add --set start_from=MODEL. `node plan` needs none"
        )
    _write(draft, out)
    _show_import(draft, source)
    show_wrapped(_next_step(draft, out))


def _show_import(draft: "SpecBuilder", source: str) -> None:
    from node.owner.planning.cautions import cautions
    from node.owner.planning.forecast import Forecast
    from node.owner.planning.report import outline
    from node.owner.recipes.needs import describe_trainable

    recipe, plan = draft.recipe, draft.plan
    carried = {key: f"={json.dumps(value)}" for key, value in recipe.carried.items()}
    rows = {
        "Source": f"{source}, {recipe.kind}",
        "Carried over": _by_section(key + value for key, value in carried.items()),
        "Ignored": _by_section(recipe.ignored),
        "Parameters": f"{plan.request.size.total:,}",
    }
    rows |= describe_trainable(plan.spec, plan.request.size)
    rows |= outline(plan, Forecast.of(plan)) | plan.needs.describe()
    show_rows({label: text for label, text in rows.items() if text})
    assumed = "The miners are assumed. `node plan` takes yours, and the flags that warnings name."
    _show_remarks([*draft.notes, assumed], cautions(plan, draft.corpus))


def _values(flags: Mapping[str, object], assignments: list[str] | None) -> dict[str, object]:
    from node.owner.planning.builder import parse_assignment

    given = {key: value for key, value in flags.items() if value is not None}
    return given | dict(map(parse_assignment, assignments or []))


def _seats(values: Mapping[str, object]) -> int:
    """A value that is no number of seats is left for the spec's validation, which explains it."""
    from protocol.spec import MAX_SEATS

    seats = values.get("roster.seats")
    return seats if type(seats) is int and 1 <= seats <= MAX_SEATS else MINERS


def _check_free(out: Path, overwrite: bool) -> None:
    if out.exists() and not overwrite:
        raise OperatorError(f"{out} exists; choose another --out, or pass --overwrite")


def _write(draft: "SpecBuilder", out: Path) -> None:
    from node.owner.planning.render import render
    from protocol.base.files import write_atomically

    try:
        write_atomically(out, render(draft).encode())
    except OSError as error:
        raise OperatorError(f"cannot write {out}: {error.strerror}; choose another --out") from None


def _next_step(draft: "SpecBuilder", out: Path) -> str:
    """Suggests the demo only if one machine can hold all of its nodes."""
    from node.owner.recipes.needs import CPU_PARAMETERS

    needs, path = draft.plan.needs, shlex.quote(str(out))
    memory = _DEMO_NODES * (needs.gpu_bytes + needs.host_bytes)
    if memory <= _DEMO_BYTES and draft.plan.request.size.total < CPU_PARAMETERS:
        return f"Wrote {out}. Try it with `node demo --run {path}`."
    return f"Wrote {out}. Measure a miner's speed on its card with `node bench --run {path}`."


def _show_remarks(notes: list[str], warnings: list[str]) -> None:
    for note in notes:
        show_wrapped(note, "Note: ")
    for warning in warnings:
        show_wrapped(warning, "Warning: ")


def _by_section(entries: Iterable[str]) -> str:
    sections: dict[str, list[str]] = {}
    for entry in entries:
        section, rest = entry.split(".", 1) if "." in entry.split("=")[0] else ("", entry)
        sections.setdefault(section, []).append(rest)
    return "; ".join(
        f"{section}: {', '.join(keys)}".removeprefix(": ") for section, keys in sections.items()
    )
