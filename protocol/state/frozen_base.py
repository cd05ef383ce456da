"""A run's frozen base: one file in its repo, which the spec names by digest. Fetched once."""

import asyncio
import hashlib
import logging
from pathlib import Path

from transformers import PretrainedConfig

from protocol.base.errors import UnavailableError
from protocol.base.files import draft_beside
from protocol.base.interfaces import Hub
from protocol.spec import RunSpec
from protocol.state.archive import BASE_PATH
from protocol.training.model import custom
from protocol.training.model.causal_lm import parse_config, shapes, size_of
from protocol.update.layout import Layout
from protocol.update.rule import UpdateRule

log = logging.getLogger(__name__)

BASE_FILE = "base.safetensors"
"""Its name in a node's folder."""
_HEADER_SLACK = 2**24


def model_config(spec: RunSpec, base: Path | None = None) -> PretrainedConfig:
    """The config of the spec's model. To compute with it, say where its base is or will be."""
    return parse_config(spec.model, spec.trainable, base)


def update_rule(spec: RunSpec, config: PretrainedConfig) -> UpdateRule:
    flat, update = shapes(config), spec.update
    layout = Layout(flat, update.parts, update.fragments, has_statistics=custom.STATISTICS in flat)
    return UpdateRule(update, layout)


def digest_of_file(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


async def fetch_base(
    spec: RunSpec, hub: Hub, repo: str, to: Path, commit: str | None = None
) -> None:
    """One attempt, unless the file is there and sound. With no `commit`, from the newest."""
    if not (spec.trainable.has_base or (spec.has_custom_model and spec.base.digest)):
        return
    if await asyncio.to_thread(digest_of_file, to) == spec.base.digest is not None:
        return
    draft = draft_beside(to, "unchecked")
    if isinstance(config := model_config(spec), custom.CustomConfig):
        frozen, widest = custom.size_of(config.base), 8
    else:
        frozen, widest = (await asyncio.to_thread(size_of, config)).frozen, 4
    log.info("downloading the frozen base, of %s parameters", f"{frozen:,}")
    try:
        commit = commit or await hub.resolve(repo)
        await hub.download(repo, commit, BASE_PATH, draft, widest * frozen + _HEADER_SLACK)
        if await asyncio.to_thread(digest_of_file, draft) != spec.base.digest:
            raise UnavailableError(f"{BASE_PATH} in {repo} is not the one that the run spec names")
        draft.replace(to)
    finally:
        draft.unlink(missing_ok=True)
