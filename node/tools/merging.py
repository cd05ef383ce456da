"""The downloaded files of a run with a frozen base, made into a whole model or a PEFT adapter."""

import asyncio
import shutil
from collections.abc import Container
from pathlib import Path

from transformers import PretrainedConfig

from protocol.base.errors import InvalidError, OperatorError
from protocol.base.interfaces import Hub
from protocol.state import archive
from protocol.state.checkpoint import CONFIG, OUTER_STATE
from protocol.state.frozen_base import BASE_FILE, fetch_base, model_config
from protocol.training.model import custom, custom_files
from protocol.training.model.model_files import WEIGHTS_FILE, load_weights, save_model
from protocol.training.model.partial_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    TRAINED_FILE,
    trained_file,
)
from protocol.training.model.whole import merge, whole_config
from protocol.upgrade.run import parse_any_spec


def has_base(files: Container[str]) -> bool:
    return archive.SPEC in files and (ADAPTER_FILE in files or TRAINED_FILE in files)


def is_custom(folder: Path) -> bool:
    """Whether these are the files of a run of its members' own model."""
    if not ((folder / archive.SPEC).exists() and (folder / CONFIG).exists()):
        return False
    return f'"model_type": "{custom.MODEL_TYPE}"'.encode() in (folder / CONFIG).read_bytes()


def check_adapter(files: Container[str]) -> None:
    if ADAPTER_CONFIG_FILE not in files:
        raise OperatorError("this run trains no LoRA adapter; leave out --adapter")


def keep_adapter(folder: Path) -> None:
    for name in (CONFIG, OUTER_STATE):
        (folder / name).unlink(missing_ok=True)


async def make_whole(hub: Hub, repo: str, commit: str, folder: Path) -> None:
    scratch = folder / ".merging"
    try:
        spec = parse_any_spec((folder / archive.SPEC).read_bytes())
        await fetch_base(spec, hub, repo, scratch / BASE_FILE, commit)
        config = model_config(spec, scratch / BASE_FILE)
        await asyncio.to_thread(_merge, config, folder, scratch)
    except InvalidError as error:
        raise OperatorError(f"{repo} cannot be merged: {error}; try another --revision") from None
    (scratch / WEIGHTS_FILE).replace(folder / WEIGHTS_FILE)
    shutil.rmtree(scratch)
    if spec.has_custom_model:
        return
    # With an adapter's config in the folder, transformers would apply the adapter again.
    for name in (trained_file(config), ADAPTER_CONFIG_FILE, OUTER_STATE):
        (folder / name).unlink(missing_ok=True)


def _merge(config: PretrainedConfig, folder: Path, out: Path) -> None:
    if isinstance(config, custom.CustomConfig):
        custom_files.save_whole(config, folder, out / BASE_FILE, out)
    else:
        save_model(whole_config(config), merge(config, load_weights(config, folder)), out)
