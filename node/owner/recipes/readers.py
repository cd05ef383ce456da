"""From what the owner names to a recipe. A file's kind is told by its content."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from node.owner.documents import read_document
from node.owner.public import locate_model
from node.owner.recipes import cerebras, flax, hub_config, scaling, training_log
from node.owner.recipes.presets import PRESETS
from node.owner.recipes.recipe import Recipe
from protocol.base.errors import OperatorError
from protocol.spec import RunSpec

_READERS = (hub_config, scaling, cerebras, flax)
_NAMING_A_MODEL = {
    "_component_": "a torchtune config, which names a Python function that builds the model",
    "_target_": "a Hydra config, which names a Python class that builds the model",
    "base_model": "an Axolotl config, which names a model",
    "model_name_or_path": "a config of TRL or LLaMA-Factory, which names a model",
    "base_model_name_or_path": "the config of a PEFT adapter, which names a model",
}
"""By the key that gives each away, at the top or under `model`."""


def is_preset(source: str) -> bool:
    """A folder of the same name is reached as ./name."""
    return source in PRESETS


def read_source(source: str) -> Recipe:
    """A preset, a file, a checkpoint's folder or a Hub model."""
    if is_preset(source):
        return PRESETS[source]()
    return read_recipe(read_mapping(locate_config(source)), source)


def locate_config(source: str) -> Path:
    path = Path(source).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if not path.exists() and (close := difflib.get_close_matches(source, PRESETS, 1, cutoff=0.7)):
        raise OperatorError(f"there is no file or preset {source}; did you mean {close[0]}?")
    config = locate_model(source, ["config.json"]) / "config.json"
    if not config.is_file():
        raise OperatorError(f"{source} has no config.json; name a checkpoint or a config file")
    return config


def read_mapping(path: Path) -> dict[str, Any]:
    document = read_document(path)
    if not isinstance(document, dict):
        raise _unknown_kind(str(path))
    return document


def read_recipe(document: Mapping[str, Any], source: str) -> Recipe:
    if training_log.recognises(document):
        raise OperatorError(
            f"{source} is a training log, and describes no model; give the config.json that was "
            "saved beside it (`node inspect` sums the log up)"
        )
    if kind := _naming_a_model(document):
        raise OperatorError(
            f"{source} is {kind}, and does not hold its sizes; give that model's Hub name or "
            "folder, with --pretrained and --lora RANK to fine-tune it"
        )
    for reader in _READERS:
        if reader.recognises(document):
            recipe: Recipe = reader.read(document, source)
            return recipe
    if is_run_spec(document):
        raise OperatorError(f"{source} is a run spec already; copy it, and edit the copy")
    raise _unknown_kind(source)


def is_run_spec(document: Mapping[str, Any]) -> bool:
    if any(reader.recognises(document) for reader in (training_log, *_READERS)):
        return False
    mostly_ours = 2 * len(document.keys() & RunSpec.model_fields) >= len(document)
    is_named = "model" in document or "name" in document
    return is_named and mostly_ours and not _naming_a_model(document)


def _naming_a_model(document: Mapping[str, Any]) -> str | None:
    model = document.get("model")
    section = model if isinstance(model, dict) else {}
    # Axolotl's `model_type` is a class, such as LlamaForCausalLM.
    if "model_type" in section or str(document.get("model_type")).islower():
        return None
    return next(
        (kind for key, kind in _NAMING_A_MODEL.items() if key in {*document, *section}), None
    )


def _unknown_kind(source: str) -> OperatorError:
    return OperatorError(
        f"{source} is of no kind that we know; give a transformers config (with model_type), "
        "Cerebras Model Zoo parameters, an Aleph Alpha Scaling config or a Flax tree of shapes"
    )
