"""A recipe's model as transformers understands it, checked without allocating a parameter."""

import dataclasses
import difflib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig

from node.owner.recipes.hub_config import NOT_THE_MODEL
from node.owner.recipes.recipe import Recipe
from protocol.base.errors import OperatorError
from protocol.training.memory import ModelSize
from protocol.training.model.causal_lm import check_fits, parse_config, shapes, size_of
from protocol.training.model.selection import with_trainable
from protocol.training.trainable import Trainable

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "max_position_embeddings"),
)
_OF_EVERY_FAMILY = ("tie_encoder_decoder", "is_decoder", "add_cross_attention")
"""transformers 4 wrote these into any config, so they are no misspellings."""


@dataclass(frozen=True)
class Architecture:
    config: PretrainedConfig
    settings: dict[str, Any]
    """In today's key names, with the family's defaults written out."""
    shapes: dict[str, tuple[int, ...]]
    context: int | None
    notes: list[str]

    @property
    def size(self) -> ModelSize:
        return size_of(self.config)

    def size_with(self, trainable: Trainable) -> ModelSize:
        return size_of(with_trainable(self.config, trainable))

    def check_length(self, sequence_length: int) -> None:
        check_fits(self.config, sequence_length)


def build(recipe: Recipe, source: str) -> Architecture:
    try:
        config = parse_config(recipe.model)
        _check_trainable(config, recipe)
        layout = shapes(config)
        if recipe.stated_shapes is not None:
            _check_shapes(layout, recipe.stated_shapes)
        settings = _settings(config)
        notes = _doubts(config, recipe.model, settings)
    except OperatorError as error:
        raise OperatorError(f"{source}: {error}") from error
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return Architecture(
        config, settings, layout, context if context and context > 0 else None, notes
    )


def _check_trainable(config: PretrainedConfig, recipe: Recipe) -> None:
    kind = config.model_type
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise OperatorError(f"this {kind} is not a decoder alone; choose a causal language model")
    if recipe.own_classes not in (None, config.architectures) and kind != "jais":
        raise OperatorError(
            f"auto_map names the repo's own code, which is never run, and may differ from "
            f"transformers' {kind}; remove auto_map if it does not"
        )


def _check_shapes(
    built: Mapping[str, tuple[int, ...]], stated: Mapping[str, tuple[int, ...]]
) -> None:
    for name in sorted(built.keys() | stated.keys()):
        if built.get(name) != stated.get(name):
            raise OperatorError(
                f"{name} is {stated.get(name, 'absent')} here, but {built.get(name, 'absent')} in "
                "the model that the other shapes describe; correct it, or give the config.json"
            )


def _settings(config: PretrainedConfig) -> dict[str, Any]:
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    settings = {
        key: value
        for key, value in json.loads(config.to_json_string()).items()
        if key not in NOT_THE_MODEL and not key.startswith("_")
        if value is not None or defaults.get(key) is not None
    }
    for key, value in list(settings.items()):
        # This is how transformers writes NaN and infinity, which a run spec cannot hold.
        endless = "__float__" in json.dumps(value)
        if endless and json.dumps(getattr(config, key)) == json.dumps(
            defaults.get(key), default=str
        ):
            del settings[key]
        elif endless or (value is None and isinstance(defaults[key], float)):
            raise OperatorError(f"{key} is {getattr(config, key)}; give a finite number")
    # The old name of rope_type, which transformers keeps beside the new.
    (settings.get("rope_parameters") or {}).pop("type", None)
    return {"model_type": config.model_type} | settings


def _doubts(
    config: PretrainedConfig, given: Mapping[str, Any], settings: Mapping[str, Any]
) -> list[str]:
    """Warns of unknown and missing keys, both of which transformers accepts silently."""
    aliases, kind = config.attribute_map, config.model_type
    declared = {field.name for field in dataclasses.fields(config)}
    declared |= {aliases[key] for key in declared & aliases.keys()}
    absent = {aliases.get(key, key) for key in declared} - {aliases.get(key, key) for key in given}
    strangers = [key for key in given if key in settings.keys() - declared - {"model_type"}]
    for key in strangers:
        if key in _OF_EVERY_FAMILY:
            continue
        if close := difflib.get_close_matches(key.lower(), absent, n=1, cutoff=0.9):
            raise OperatorError(f"{kind} has no setting {key}; did you mean {close[0]}?")
    notes = []
    if strangers:
        notes.append(f"{kind} does not declare {', '.join(strangers)}: kept, perhaps to no effect.")
    sizes = [key for key in (aliases.get(size, size) for size in _SIZES) if key in absent]
    if assumed := [f"{key} {settings[key]}" for key in sizes if key in settings]:
        notes.append(f"Not given, so {kind}'s defaults: {', '.join(assumed)}.")
    return notes
