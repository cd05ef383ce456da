"""Reads the source and the data that an owner names, and hands them to the planner."""

import copy
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from node.owner.data.examples import chat_lengths
from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.data.prepare import prepare
from node.owner.data.tokenizer import ByteEncoder, load_tokenizer
from node.owner.documents import parse_document
from node.owner.planning.capacity import plan_that_fits
from node.owner.planning.fleet import Fleet
from node.owner.planning.forecast import Corpus
from node.owner.planning.plan import Plan, Request
from node.owner.planning.training import length_for
from node.owner.recipes.hub_config import READABLE_QUANTISATION
from node.owner.recipes.readers import is_preset, locate_config, read_mapping, read_source
from node.owner.recipes.recipe import Recipe
from node.owner.spec_file import in_todays_terms, validate_spec
from protocol.base.errors import OperatorError
from protocol.spec import LATEST_VERSION, RunSpec
from protocol.training.data.shards import DEFAULT_SHARD_TOKENS, token_dtype
from protocol.training.memory import ModelSize
from protocol.training.trainable import Trainable

if TYPE_CHECKING:
    from transformers import PretrainedConfig

FRIENDS, FRIENDS_SEATS = 2, 4
"""Whom fine-tuning on chats is planned for, if the owner names no number."""
_SMALL_FILE = 2**26
"""Text up to this size is prepared on the spot, to be counted."""


@dataclass(frozen=True)
class Choices:
    values: dict[str, Any] = field(default_factory=dict)
    """By dotted key of the run spec. These have the last word."""
    pretrained: bool = False
    data: Path | None = None
    steps_per_round: int | None = None
    fleet: Fleet = field(default_factory=Fleet)
    tokens: float | None = None
    data_tokens: float | None = None
    guesses_miners: bool = False
    """Whether the fleet's number of miners is ours, and not the owner's."""


@dataclass(frozen=True)
class SpecBuilder:
    recipe: Recipe
    plan: Plan
    corpus: Corpus | None
    notes: list[str]
    weights: str | None
    """Those that a pretrained run starts from, unless the source was only a config."""


def parse_assignment(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"\w+(\.\w+)*", key) or key == "model":
        raise OperatorError(f"--set {text} should be KEY=VALUE, as in --set roster.seats=32")
    return key, _mapping(parse_document(f"value: {value}".encode(), f"--set {key}"), key)["value"]


def lora_keys(rank: int | None) -> dict[str, object]:
    """What `--lora` stands for."""
    if rank is None:
        return {}
    return {"lora.r": rank, "lora.lora_alpha": 2 * rank, "lora.target_modules": "all-linear"}


def draft_spec(source: str, choices: Choices, folder: Path) -> SpecBuilder:
    """`folder` is where the spec will lie, which its relative paths start from."""
    recipe = read_source(source)
    weights = _weights_of(source, choices)
    if choices.pretrained and recipe.quantisation not in (None, READABLE_QUANTISATION):
        raise OperatorError(
            f"{source}: quantization_config says that its weights are in {recipe.quantisation}, "
            "which we cannot read; start from a copy in bfloat16, or leave out --pretrained"
        )
    recipe.choose_optimizer(choices.values.get("inner.optimizer", "kron"))
    for key, value in choices.values.items():
        if key.startswith("model."):
            _assign({"model": recipe.model}, key, value)
    # Not before now: a bad file should not wait for torch to load.
    from node.owner.recipes.architecture import build
    from node.owner.recipes.trial import try_a_pass

    architecture = build(recipe, source)
    try_a_pass(architecture.config, source)
    stated = _stated(source, weights, recipe, choices, folder) | {"model": architecture.settings}
    trainable = _trainable(source, recipe, stated, choices)
    trainable, remarks = _settle(architecture.config, trainable, weights, choices.data)
    if trainable.lora:
        settled = asdict(trainable.lora).items()
        stated["lora"] |= {k: list(v) for k, v in settled if isinstance(v, tuple)}
    size = architecture.size_with(trainable)
    corpus, lengths = _read_data(weights, choices, size)
    fleet = choices.fleet
    if choices.guesses_miners and choices.pretrained and len(lengths):
        fleet = replace(fleet, miners=FRIENDS, seats=FRIENDS_SEATS)
    request = Request(
        *(size, architecture.context, fleet, stated, choices.tokens),
        *(recipe.schedule, choices.steps_per_round, source),
        corpus_tokens=corpus.tokens if corpus else None,
        chat_length=length_for(lengths, architecture.context) if len(lengths) else None,
    )
    plan = plan_that_fits(request)
    architecture.check_length(plan.spec.inner.sequence_length)
    notes = [*recipe.notes, *architecture.notes, *remarks, *_explain(plan)]
    if plan.request.fleet != fleet:
        notes.append("One H100 cannot hold this run, so larger miners are assumed (--gpu).")
    if choices.pretrained and not weights:
        notes.append(
            f"{source} has no weights, which a plan does not need. Before the launch, put the "
            f"checkpoint in {plan.spec.start_from}, or name it with --set start_from=MODEL."
        )
    notes += _check_data(choices.data, plan.spec, weights, size)
    if too_long := int((lengths > plan.spec.inner.sequence_length + 1).sum()):
        notes.append(
            f"{too_long:,} of {len(lengths):,} examples are too long for the sequence length, and "
            f"will be left out; the longest has {lengths.max():,} tokens."
        )
    return SpecBuilder(recipe, plan, corpus, notes, weights)


def _weights_of(source: str, choices: Choices) -> str | None:
    """The Hub model or the folder that a pretrained run starts from, if it is known."""
    if not choices.pretrained:
        return None
    if isinstance(named := choices.values.get("start_from"), str):
        return named
    if not (path := Path(source).expanduser()).is_file():
        return None if is_preset(source) else source
    has_weights = path.name == "config.json" and any(path.parent.glob("*.safetensors"))
    return str(path.parent) if has_weights else None


def _stated(
    source: str, weights: str | None, recipe: Recipe, choices: Choices, folder: Path
) -> dict[str, Any]:
    stated = {"name": _name(source)} | copy.deepcopy(recipe.spec)
    if choices.tokens:
        stated.pop("rounds", None)
    if choices.pretrained:
        stated["start_from"] = _reference(weights, folder) or f".{os.sep}{_name(source)}-weights"
    if choices.data:
        stated["data"] = {"path": _relative(choices.data, folder)}
    for key, value in choices.values.items():
        if not key.startswith("model."):
            _assign(stated, key, _reference(value, folder) if key == "data.tokenizer" else value)
    return in_todays_terms(stated, "--set")


def _trainable(source: str, recipe: Recipe, stated: dict[str, Any], choices: Choices) -> Trainable:
    """What trains. A base that was published in bfloat16 is held so, since that loses nothing."""
    if choices.pretrained and (stated.get("lora") or stated.get("freeze")):
        published = {} if is_preset(source) else read_mapping(locate_config(source))
        dtypes = (published.get("dtype"), published.get("torch_dtype"))
        if recipe.quantisation or "bfloat16" in dtypes:
            stated.setdefault("base", {"dtype": "bfloat16"})
    keys = ("version", "name", "model", "start_from", "lora", "freeze", "base")
    document = {"version": LATEST_VERSION} | {key: stated[key] for key in keys if key in stated}
    return validate_spec(document, f"the run spec for {source}").trainable


def _settle(
    config: "PretrainedConfig", trainable: Trainable, weights: str | None, data: Path | None
) -> tuple[Trainable, list[str]]:
    """Finds untrained tokens as the launch will, unless the weights are not on this machine yet."""
    if not trainable.has_base:
        return trainable, []
    from node.owner.recipes.adapters import settle_targets
    from node.owner.recipes.untrained import settle_rows, stored_weights

    remarks, folder = [], Path(weights or "").expanduser()
    if trainable.lora:
        trainable = replace(trainable, lora=(lora := settle_targets(config, trainable.lora)))
        if lora.target_parameters:
            remarks.append("The stacked experts get adapters too (lora.target_parameters).")
    if weights and any(folder.glob("*.safetensors")) and data and is_prepared(data):
        trainable, remark = settle_rows(config, trainable, stored_weights(folder), data)
        remarks += filter(None, [remark])
    return trainable, remarks


def _read_data(
    weights: str | None, choices: Choices, size: ModelSize
) -> tuple[Corpus | None, npt.NDArray[np.int64]]:
    """The corpus, if its size is known, and the length of each chat in it."""
    data, corpus, lengths = choices.data, None, np.empty(0, np.int64)
    tokenizer = choices.values.get("data.tokenizer") or weights
    if data and is_prepared(data):
        corpus, lengths = _corpus(data), chat_lengths(data)
    elif data and choices.pretrained and tokenizer and data.exists() and _is_small(data):
        with tempfile.TemporaryDirectory() as scratch:
            prepare([str(data)], folder := Path(scratch, "data"), tokenizer=str(tokenizer))
            corpus, lengths = _corpus(folder), chat_lengths(folder)
    if tokens := choices.data_tokens:
        width = token_dtype(size.vocab_size).itemsize
        corpus = Corpus(tokens, int(tokens * width), DEFAULT_SHARD_TOKENS)
    return corpus, lengths


def _is_small(data: Path) -> bool:
    sizes = (each.stat().st_size for each in chain([data], data.rglob("*")) if each.is_file())
    return all(total <= _SMALL_FILE for total in accumulate(sizes))


def _corpus(folder: Path) -> Corpus:
    index = read_manifest(folder)
    counts = [shard.tokens for shard in index.train]
    return Corpus(sum(counts), sum(map(index.file_size, index.shards)), max(counts))


def _explain(plan: Plan) -> Iterator[str]:
    request, inner = plan.request, plan.document["inner"]
    if ours := [key for key in inner if key not in request.stated.get("inner", {})]:
        listed = ", ".join(f"{key} {inner[key]}" for key in ours)
        yield f"Our starting values, not tuned for this model: {listed}."
    if limit := plan.spec.max_steps_per_round:
        yield (
            f"A miner rests after {limit:,} step(s) in a round (max_steps_per_round), so faster "
            f"cards add no tokens, and fewer than {plan.miners} miner(s) train on less."
        )
    if request.fleet.seats:
        yield (
            f"{plan.miners} miners are assumed, and {request.fleet.seats} get a seat. Each reads "
            "as much, so name any other number with --set roster.seats=N."
        )
    if schedule := request.schedule:
        steps = f"{request.steps_per_round or plan.steps_per_round} inner steps a round"
        flag = " (--steps-per-round)" if request.steps_per_round else ""
        yield (
            f"The schedule's steps became rounds at {steps}{flag}: {schedule.warmup:,} of warm-up, "
            f"{schedule.decay_steps:,} of decay{', fitted to --tokens' if request.tokens else ''}. "
            "The batch is each miner's."
        )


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
