"""A custom model's base file, and its whole checkpoint.

Each round publishes only what can change. What cannot is uploaded once, as the base.
"""

from pathlib import Path

from safetensors.torch import load_file, save_file

from protocol.base.errors import OperatorError
from protocol.base.files import replacing
from protocol.training.model.causal_lm import unflatten
from protocol.training.model.custom import CustomConfig, first_difference, shapes_of
from protocol.training.model.model_files import WEIGHTS_FILE, load_weights


def save_base(config: CustomConfig, start: Path, base: Path) -> None:
    """From the checkpoint that the run starts from. A model with no such tensors gets no file."""
    files = map(load_file, sorted(start.glob("model*.safetensors")))
    stored, wanted = {name: value for file in files for name, value in file.items()}, config.base
    # A finished run's checkpoint lacks the buffers that are not persistent.
    wanted = {name: each for name, each in wanted.items() if name in stored or each.saved_as != ()}
    found = {name: tuple(stored[name].shape) for name in wanted if name in stored}
    if difference := first_difference(found, shapes_of(wanted)):
        raise OperatorError(
            f"cannot start from {start}: {difference}; correct start_from or the model"
        )
    if wanted:
        with replacing(base) as draft:
            tensors = {name: stored[name] for name in wanted}
            save_file(tensors, draft, {"format": "pt", "version": "1"})


def save_whole(config: CustomConfig, folder: Path, base: Path, out: Path) -> None:
    """The published checkpoint in `folder`, with every key of the model's `state_dict`."""
    stored = config.by_name(unflatten(load_weights(config, folder), config.shapes))
    stored |= load_file(base) if base.exists() else {}
    whole = {}
    for name, entry in config.entries().items():
        for place, key in enumerate([name] if entry.saved_as is None else entry.saved_as):
            value = stored[name].round().long() if entry.kind == "counted" else stored[name]
            whole[key] = value.clone() if place else value  # safetensors holds no tensor twice
    with replacing(out / WEIGHTS_FILE) as draft:
        save_file(whole, draft, {"format": "pt"})
