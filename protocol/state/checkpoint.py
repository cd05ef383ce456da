"""The global state as a folder that plain `from_pretrained` loads, and back."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PretrainedConfig

from protocol.base.errors import InvalidError
from protocol.training.model.model_files import load_weights, save_model
from protocol.update.rule import UpdateRule

CONFIG = "config.json"
OUTER_STATE = "outer_state.safetensors"
_MOMENTUM = "momentum"


def encode_config(
    model: Mapping[str, object],
    *,
    last_allreduce_block: int,
    scores: Mapping[int, str],
    inner_step: int = 0,
    block_list: Sequence[int] = (),
    page_counts: Sequence[int] = (),
    miner: Mapping[str, object] | None = None,
) -> bytes:
    """`config.json`: the model's `hub_config`, with the swarm's keys."""
    content = {
        **model,
        "all_reduce_scores": {str(uid): status for uid, status in scores.items()},
        "block_list": list(block_list),
        "inner_step": inner_step,
        "last_allreduce_block": last_allreduce_block,
        "page_counts": list(page_counts),
        "swarm_config_version": 1,
    }
    if miner:
        content["swarm_miner"] = dict(miner)
    return f"{json.dumps(content, indent=2, sort_keys=True)}\n".encode()


def is_weights_file(path: str) -> bool:
    return "/" not in path and path.endswith((".safetensors", ".safetensors.index.json"))


def write_weights(config: PretrainedConfig, weights: Tensor, folder: Path) -> dict[str, Path]:
    """Returns the files by name. The config is left to `encode_config`."""
    save_model(config, weights, folder)
    return {path.name: path for path in sorted(folder.iterdir()) if is_weights_file(path.name)}


def write_checkpoint(
    config: PretrainedConfig,
    rule: UpdateRule,
    piece: Callable[[int], bytes],
    folder: Path,
    allocate: Callable[[int], Tensor] = torch.empty,
) -> dict[str, Path]:
    """The weights and the outer momentum."""
    layout = rule.layout
    weights = allocate(layout.size)
    momentum = allocate(layout.size) if rule.config.outer_momentum else torch.empty(0)
    for index, span in enumerate(layout.pieces):
        weights[span.slice], its_momentum = rule.open_piece(index, piece(index))
        if its_momentum is not None:
            momentum[span.slice] = its_momentum
    folder.mkdir(parents=True, exist_ok=True)
    try:
        save_file({_MOMENTUM: momentum}, folder / OUTER_STATE, {"version": "1"})
        return write_weights(config, weights, folder)
    except SafetensorError as error:
        raise OSError(f"writing {folder}: {error}") from None


def read_checkpoint(
    config: PretrainedConfig,
    rule: UpdateRule,
    folder: Path,
    allocate: Callable[[int], Tensor] = torch.empty,
) -> Iterator[bytes]:
    """Its pieces, in order. Whether they are the right ones is for a seal to say."""
    layout, weights = rule.layout, load_weights(config, folder, allocate)
    momentum = _read_momentum(folder, layout.size) if rule.config.outer_momentum else None
    for span in layout.pieces:
        yield rule.piece(weights[span.slice], None if momentum is None else momentum[span.slice])


def _read_momentum(folder: Path, size: int) -> Tensor:
    try:
        momentum = load_file(folder / OUTER_STATE).get(_MOMENTUM)
    except (SafetensorError, FileNotFoundError) as error:
        raise InvalidError(f"{OUTER_STATE} cannot be read: {error}") from None
    if momentum is None or momentum.shape != (size,) or momentum.dtype != torch.float32:
        raise InvalidError(f"{OUTER_STATE} does not fit the model")
    return momentum
