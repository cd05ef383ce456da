"""What `node inspect` finds in a file: facts for programs, and lines for people."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from node.owner.recipes import hub_config, training_log
from node.owner.recipes.needs import BLOCK_SECONDS, Needs, describe_trainable
from node.owner.recipes.readers import (
    is_preset,
    is_run_spec,
    locate_config,
    read_mapping,
    read_recipe,
    read_source,
)
from node.owner.recipes.recipe import Recipe
from node.owner.spec_file import validate_spec
from protocol.spec import RunSpec


@dataclass
class Inspection:
    facts: dict[str, Any]
    rows: dict[str, str]
    notes: list[str] = field(default_factory=list)
    chart: list[str] = field(default_factory=list)


def inspect(source: str) -> Inspection:
    if is_preset(source):
        return _model(read_source(source), source)
    document = read_mapping(locate_config(source))
    if training_log.recognises(document):
        return _log(training_log.TrainingLog.read(document, source))
    if is_run_spec(document):
        spec = validate_spec(document, source)
        found = _model(Recipe("a run spec", spec.model), source, spec)
        document = spec.model
    else:
        found = _model(read_recipe(document, source), source)
    if (scores := hub_config.count_scores(document, source)) is not None:
        found.facts["scores"] = scores
        found.rows["Scores"] = ", ".join(f"{count} {status}" for status, count in scores.items())
    return found


def _model(recipe: Recipe, source: str, spec: RunSpec | None = None) -> Inspection:
    # Not before now: a log, or a bad file, should not wait for torch to load.
    from node.owner.recipes.adapters import settle_targets
    from node.owner.recipes.architecture import build

    architecture = build(recipe, source)
    size, notes = architecture.size, [*recipe.notes, *architecture.notes]
    facts = {"kind": recipe.kind, "parameters": size.parameters, "shapes": architecture.shapes}
    rows = {
        "Kind": recipe.kind,
        "Model": f"{recipe.model['model_type']}: {size.layers} layers, {size.width:,} wide, "
        f"a vocabulary of {size.vocab_size:,}",
        "Parameters": f"{size.parameters:,} in {len(architecture.shapes)} tensors",
    }
    if spec is not None:
        architecture.check_length(spec.inner.sequence_length)
        trainable = spec.trainable
        if spec.lora and not spec.base.digest:  # A launched run's adapters stay as they are.
            trainable = replace(trainable, lora=settle_targets(architecture.config, spec.lora))
        size = architecture.size_with(trainable)
        facts["trainable_parameters"] = size.parameters
        rows |= describe_trainable(spec, size)
        needs, inner = Needs.of(spec, size), spec.inner
        facts["needs"] = asdict(needs)
        rows["Inner step"] = f"{inner.optimizer}, {inner.batch_size} x {inner.sequence_length}"
        minutes = spec.blocks_per_round * BLOCK_SECONDS / 60
        rows["Round"] = f"{spec.blocks_per_round} blocks, {minutes:g} minutes on the real chain"
        rows |= needs.describe()
    return Inspection(facts | {"notes": notes}, rows, notes)


def _log(log: training_log.TrainingLog) -> Inspection:
    facts: dict[str, Any] = {"kind": "a training log", **log.summary()}
    planned = f" of {log.max_steps:,}" if log.max_steps else ""
    rows = {"Kind": facts["kind"], "Steps": f"{facts['steps']:,}{planned}"}
    for key, values in facts["quantities"].items():
        first, last, low, high = (_brief(values[end]) for end in ("first", "last", "min", "max"))
        rows[key] = last if low == high else f"{first} to {last} (least {low}, most {high})"
        if values["not_finite"]:
            rows[key] += f"; not finite {values['not_finite']} time(s)"
    if broken := log.never_finite():
        facts["never_finite"] = broken
        rows |= dict.fromkeys(broken, "not finite")
    chart = log.chart()
    return Inspection(facts, rows, [] if chart else ["The log has no finite loss to draw."], chart)


def _brief(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
