"""The Model Zoo's layouts, each turned into the flat one of release 2.0."""

from collections.abc import Mapping
from typing import Any

_RENAMED = {"weight_decay_rate": "weight_decay", "lr": "learning_rate"}
_PRECISION_KEYS = ("max_gradient_norm", "max_gradient_value")


def flat_layout(document: Mapping[str, Any]) -> Mapping[str, Any]:
    if _section(_section(document, "trainer"), "init"):
        document = _from_trainer(document["trainer"])
    if not (optimizer := _section(document, "optimizer")):
        return document
    renamed = {_RENAMED[key]: value for key, value in optimizer.items() if key in _RENAMED}
    kept = {key: value for key, value in optimizer.items() if key not in _RENAMED}
    return {**document, "optimizer": renamed | kept}


def _from_trainer(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """The `trainer:` layout of the later releases."""
    init, fit = trainer["init"], _section(trainer, "fit")
    optimizer: dict[str, Any] = {}
    for name in _section(init, "optimizer"):
        optimizer = {"optimizer_type": name, **_section(init["optimizer"], name)}
    if pieces := _schedulers(init.get("schedulers")):
        optimizer["learning_rate"] = pieces
    precision = _section(init, "precision")
    optimizer |= {key: precision[key] for key in _PRECISION_KEYS if precision.get(key)}
    callbacks = dict(_named(init.get("callbacks")))
    return {
        "model": {**_section(callbacks, "Lora"), **_section(init, "model")},
        "optimizer": optimizer,
        "runconfig": {
            "max_steps": _section(init, "loop").get("max_steps"),
            "seed": init.get("seed"),
            "checkpoint_path": fit.get("ckpt_path"),
        },
        "train_input": _section(fit, "train_dataloader"),
        "sparsity": init.get("sparsity"),
    }


def _schedulers(listed: object) -> list[dict[str, Any]]:
    pieces = []
    for name, settings in _named(listed):
        if name == "SequentialLR":
            pieces += _schedulers(settings.get("schedulers"))
        else:
            pieces.append({"scheduler": name, **settings})
    return pieces


def _named(listed: object) -> list[tuple[str, Mapping[str, Any]]]:
    """A list whose entries are each `Name: {settings}`."""
    entries = listed if isinstance(listed, list) else [listed]
    sections = [entry for entry in entries if isinstance(entry, dict)]
    return [(name, _section(entry, name)) for entry in sections for name in entry]


def _section(document: Any, key: str) -> Mapping[str, Any]:
    return section if isinstance(section := document.get(key), dict) else {}
