"""A recipe, the owner's choices and our defaults, merged into a run spec."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.data.tokenizer import ByteEncoder, load_tokenizer
from node.owner.documents import parse_document
from node.owner.recipes.readers import is_preset, read_source
from node.owner.recipes.recipe import Recipe
from node.owner.spec_file import validate_spec
from protocol.base.errors import OperatorError
from protocol.spec import LATEST_VERSION, SPARSE_AUDIT_ROWS, Deadlines, RunSpec
from protocol.training.memory import ModelSize
from protocol.update.config import MUON_MOMENTUM

if TYPE_CHECKING:
    from node.owner.recipes.architecture import Architecture

PRETRAINED_RATE = 1e-4
WARMUP_ROUNDS = 3

_DEFAULT_BLOCKS: int = RunSpec.model_fields["blocks_per_round"].default


@dataclass(frozen=True)
class Choices:
    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key of the run spec. These have the last word."""
    pretrained: bool = False
    data: Path | None = None
    steps_per_round: int = 100


@dataclass(frozen=True)
class SpecBuilder:
    recipe: Recipe
    architecture: "Architecture"
    document: dict[str, Any]
    """Only the keys that are worth the owner's attention."""
    spec: RunSpec
    notes: list[str]


def parse_assignment(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key) or key == "model":
        raise OperatorError(f"--set {text} should be KEY=VALUE, as in --set roster.seats=32")
    return key, _mapping(parse_document(f"value: {value}".encode(), f"--set {key}"), key)["value"]


def draft_spec(source: str, choices: Choices, folder: Path) -> SpecBuilder:
    """`folder` is where the spec will lie, which its relative paths start from."""
    recipe = read_source(source)
    if choices.pretrained and (is_preset(source) or Path(source).expanduser().is_file()):
        raise OperatorError(
            f"{source} has no weights; with --pretrained, name a Hub model or a checkpoint's folder"
        )
    for key, value in choices.values.items():
        if key.startswith("model."):
            _assign({"model": recipe.model}, key, value)
    # Not before now: a bad file should not wait for torch to load.
    from node.owner.recipes.architecture import build

    architecture = build(recipe, source)
    size, notes = architecture.size, [*recipe.notes, *architecture.notes]
    document = {"version": LATEST_VERSION, "name": _name(source)}
    document |= {"blocks_per_round": _DEFAULT_BLOCKS} | recipe.spec
    document["model"] = architecture.settings
    document |= _training(recipe, architecture, choices, notes)
    if choices.pretrained:
        document["start_from"] = _reference(source, folder)
    if choices.data:
        document["data"] = {"path": _relative(choices.data, folder)}
    document |= _pace(choices.values.get("blocks_per_round"))
    for key, value in choices.values.items():
        if not key.startswith("model."):
            _assign(document, key, _reference(value, folder) if key == "data.tokenizer" else value)
    spec = validate_spec(document, f"the run spec for {source}")
    architecture.check_length(spec.inner.sequence_length)
    notes += _check_data(choices.data, spec, source if choices.pretrained else None, size)
    return SpecBuilder(recipe, architecture, document, spec, notes)


def _training(
    recipe: Recipe, architecture: "Architecture", choices: Choices, notes: list[str]
) -> dict[str, Any]:
    size, given = architecture.size, recipe.spec.get("inner", {})
    length = min(architecture.context or 2048, 2048, 2 ** size.width.bit_length())
    defaults = {
        "optimizer": "adamw" if choices.pretrained else "muon",
        # The demo's measured rate, falling with the width as muP has it.
        "learning_rate": float(f"{0.012 * min(128 / size.width, 1):.1g}"),
        "batch_size": 2 ** min(max((size.parameters // 4096 // length).bit_length(), 3), 8),
        "sequence_length": length,
    }
    if choices.pretrained:
        defaults["learning_rate"] = PRETRAINED_RATE
    is_sparse = choices.values.get("update.codec") == "sparse"
    if choices.values.get("inner.optimizer", (defaults | given)["optimizer"]) == "muon":
        defaults["muon_momentum"] = MUON_MOMENTUM["sparse" if is_sparse else "dense"]
    ours = [key for key in defaults if key not in given and f"inner.{key}" not in choices.values]
    if ours:
        listed = ", ".join(f"{key} {defaults[key]}" for key in ours)
        notes.append(f"Our starting values, not tuned for this model: {listed}.")
    training: dict[str, Any] = {"inner": defaults | given}
    if is_sparse:
        training["incentives"] = {"audit_rows": SPARSE_AUDIT_ROWS}
    if recipe.schedule:
        training |= recipe.schedule.in_rounds(choices.steps_per_round)
        notes.append(
            f"The schedule's steps became rounds at {choices.steps_per_round} inner steps a round "
            f"(--steps-per-round): {recipe.schedule.warmup:,} of warm-up, "
            f"{recipe.schedule.decay_steps:,} of decay. The batch is each miner's."
        )
    elif "learning_rate" not in given and not choices.pretrained:
        training["schedule"] = {"warmup_rounds": WARMUP_ROUNDS}
    return training


def _pace(blocks_per_round: object) -> dict[str, Any]:
    """A shorter round takes its deadlines with it. Finality's lag does not shrink."""
    if not isinstance(blocks_per_round, int) or blocks_per_round >= _DEFAULT_BLOCKS:
        return {}
    deadlines = {
        phase: max(blocks * blocks_per_round // _DEFAULT_BLOCKS, 2)
        for phase, blocks in Deadlines().model_dump().items()
    }
    deadlines["anchor"] = Deadlines().anchor
    least = deadlines["collect"] + deadlines["reduce"] + deadlines["anchor"] + 2
    return {"deadlines": deadlines | {"slot": max(deadlines["slot"], least)}}


def _check_data(
    data: Path | None, spec: RunSpec, weights: str | None, size: ModelSize
) -> list[str]:
    if data and not data.exists():
        return [f"{data} does not exist yet; `node data prepare --out {data}` makes it."]
    if data and is_prepared(data):
        return _check_shards(data, weights, size)
    if spec.data.tokenizer or spec.start_from or size.vocab_size <= 2 * ByteEncoder.vocab_size:
        return []
    return [
        f"Text is read as bytes, which use 256 of the model's {size.vocab_size:,} tokens, "
        "until data.tokenizer names a tokenizer or data.path prepared shards."
    ]


def _check_shards(data: Path, weights: str | None, size: ModelSize) -> list[str]:
    if (vocab_size := read_manifest(data).vocab_size) > size.vocab_size:
        raise OperatorError(
            f"{data} has {vocab_size:,} kinds of token, and the model only {size.vocab_size:,}; "
            f"prepare it with the model's tokenizer, or add --set model.vocab_size={vocab_size}"
        )
    if weights:
        theirs = load_tokenizer(str(data / TOKENIZER_FOLDER))
        if theirs.get_vocab() != load_tokenizer(weights).get_vocab():
            raise OperatorError(
                f"{data} was prepared with another tokenizer than the weights know; "
                f"prepare it again with --tokenizer {weights}"
            )
    elif 2 * vocab_size < size.vocab_size:
        return [f"The data uses {vocab_size:,} of the model's {size.vocab_size:,} tokens."]
    return []


def _name(source: str) -> str:
    stem = re.sub(r"(\.(config|params|shapes|json|ya?ml|txt))+$", "", Path(source).name)
    return re.sub(r"[^A-Za-z0-9_-]+", "-", stem).strip("-_")[:40] or "run"


def _reference(name: object, folder: Path) -> object:
    """A Hub model's name as it is, and a folder as seen from the spec."""
    if isinstance(name, str) and (path := Path(name).expanduser()).is_dir():
        return _relative(path, folder)
    return name


def _relative(path: Path, folder: Path) -> str:
    path, folder = path.expanduser().resolve(), folder.resolve()
    if not path.is_relative_to(folder):
        return str(path)
    return f".{os.sep}{path.relative_to(folder)}"


def _assign(document: dict[str, Any], key: str, value: object) -> None:
    *sections, last = key.split(".")
    for section in sections:
        document = _mapping(document.setdefault(section, {}), key)
    document[last] = value


def _mapping(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise OperatorError(f"--set {key} reaches into a value that has no keys; check the name")
    return value
