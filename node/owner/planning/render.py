"""A drafted run spec as the short, commented YAML that its owner goes on to edit."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from node.owner.planning.builder import SpecBuilder
from node.owner.planning.forecast import Forecast
from node.owner.planning.report import outline
from protocol.spec import RunSpec
from protocol.spec.signed import dump_yaml

_HINTS = {
    "network": "finney",
    "netuid": "<your subnet's number>",
    "repo": "<account>/<model>",
    "owner": "<the hotkey that signs this spec>",
    "coordinators": "[<validators' hotkeys, in order>]",
    "start_block": "<where round 1 begins>",
}
_NO_DATA = "# data:\n#   path: ./data  # Text or prepared shards; without it, Python's own source."
_REMARKS = {
    "blocks_per_round": "A block is 12 s on the real chain.",
    "rounds": "How many are sealed. Skipped ones do not count.",
    "epochs": "The run ends after these, in as many rounds as its miners need.",
    "max_steps_per_round": "A miner then rests, so that the run keeps to its budget.",
    "sharding": "The model is meant for several GPUs: a miner that leaves some unused is warned.",
    "start_from": "Round 0 has these weights.",
    "lora": "PEFT's keys. Only the adapters train, and only they are sent.",
    "base.dtype": "Of the frozen weights, which each node fetches once.",
    "data.path": "Text, chats, or the shards of `node data prepare`.",
    "inner": "Each miner's own steps.",
    "inner.batch_size": "Sequences in one step, over as many passes as it takes.",
    "schedule": "The share of the learning rate in each round.",
    "inner.optimizer": "Only kron can be replayed; any other trusts its miners.",
    "update": "How progress is rounded and merged.",
    "update.steps_per_sync": "The fewest inner steps between two syncs. More saves traffic.",
    "deadlines": "In blocks.",
    "roster.seats": "The most miners at a time.",
    "publish": "What the run measures and uploads.",
    "model": "A transformers config.",
}


def render(draft: SpecBuilder) -> str:
    plan, needs = draft.plan, draft.plan.needs
    parameters = plan.request.size.total
    header = (
        f"A run of {parameters:,} parameters, from {draft.recipe.kind}.",
        *(f"{topic}: {text}." for topic, text in outline(plan, Forecast.of(plan)).items()),
        *(f"{topic}: {needs.describe()[topic]}." for topic in ("GPU memory", "Host memory")),
    )
    hints = [f"{key}: {hint}" for key, hint in _HINTS.items() if key not in plan.document]
    return render_document(plan.document, header, draft.notes, hints)


def render_document(
    keys: Mapping[str, Any],
    header: Sequence[str],
    notes: Sequence[str] = (),
    hints: Sequence[str] = (),
) -> str:
    paragraphs = [
        _comment(*header, "Keys that are left out have the defaults of docs/run-spec.md."),
        *([_comment(*notes)] if notes else []),
    ]
    document = {key: keys[key] for key in RunSpec.model_fields if key in keys}
    sections = {key: value for key, value in document.items() if isinstance(value, dict)}
    paragraphs.append("\n".join(_lines({k: v for k, v in document.items() if k not in sections})))
    if hints:
        paragraphs.append(_comment("The devnet or `node launch` fills these in.", *hints))
    if "data" not in sections:
        paragraphs.append(_NO_DATA)
    for key in sorted(sections, key=lambda key: key == "model"):
        paragraphs.append("\n".join(_lines({key: sections[key]})))
    return "\n\n".join(paragraphs) + "\n"


def _lines(mapping: Mapping[str, Any], path: str = "") -> Iterator[str]:
    for key, value in mapping.items():
        remark = f"  # {_REMARKS[path + key]}" if path + key in _REMARKS else ""
        if isinstance(value, dict) and value:
            yield f"{_inline(key)}:{remark}"
            yield from (f"  {line}" for line in _lines(value, f"{path}{key}."))
        else:
            yield f"{_inline(key)}: {_inline(value)}{remark}"


def _inline(value: object) -> str:
    return dump_yaml([value], inline=True).strip()[1:-1]


def _comment(*sentences: str) -> str:
    """Makes a YAML comment. Notes quote the source's keys, which must not break out of it."""
    printable = ("".join(c if c.isprintable() else " " for c in text) for text in sentences)
    return "\n".join(f"# {line}" for text in printable for line in textwrap.wrap(text, 98))
