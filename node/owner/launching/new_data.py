"""Uploading another corpus for a run that is under way."""

import asyncio
import hashlib
import json
from pathlib import Path

from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.generation import (
    GENERATION_FILE,
    encode_generation,
    tuned_generation,
)
from node.owner.launching.corpus import prepare_data, train_rows
from node.owner.launching.launch import revise
from node.owner.launching.run_repo import check_folder, upload_data
from node.owner.recipes.untrained import find_untrained, listed, stored_weights
from protocol.base.errors import OperatorError
from protocol.base.interfaces import Hub
from protocol.messages.amendments import NewData
from protocol.run import Run
from protocol.state.archive import Archive
from protocol.state.checkpoint import CONFIG
from protocol.state.frozen_base import fetch_base
from protocol.state.shard_cache import open_corpus
from protocol.training.data.shards import MANIFEST_FILE
from protocol.training.model.causal_lm import parse_config

_TOKENIZER_FILE = "tokenizer.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_LIMIT = 2**27
_CURE = "fetch that with `node download --out FOLDER`, and prepare the data with --tokenizer FOLDER"


async def upload_new_data(run: Run, folder: Path, hub: Hub, scratch: Path) -> NewData:
    """Uploads to a new repo, since audits and `node pages` still read the old shards."""
    if run.spec.has_custom_model:
        raise OperatorError("this run's members bring their own data; ask them to change it")
    if not is_prepared(folder):
        raise OperatorError(
            f"{folder} is not prepared data; run `node data prepare` with the run's tokenizer"
        )
    await _check_tokenizer(run, folder, hub)
    spec = revise(run.spec, data={"path": str(folder)})
    folder = await asyncio.to_thread(prepare_data, spec, scratch)
    check_folder(folder)
    current = await open_corpus(run, hub, scratch / "current", limit=0)
    current.corpus.train_on(read_manifest(folder), block=0, validators_block=0)  # as peers will
    await _check_rows(run, folder, hub, scratch / "base")
    digest = hashlib.sha256((folder / MANIFEST_FILE).read_bytes()).hexdigest()
    owner, name = run.repo.split("/")
    repo = f"{owner}/{name[:80]}-data-{digest[:8]}"
    chunks = await upload_data(hub, revise(spec, data={"repo": repo}), folder, scratch)
    rows = train_rows(spec, folder) if run.spec.data.rows else None
    await _publish_chat_settings(run, folder / TOKENIZER_FOLDER, hub, scratch / "settings")
    return NewData(repo=repo, manifest=digest, chunks=str(chunks), rows=rows)


async def _check_tokenizer(run: Run, folder: Path, hub: Hub) -> None:
    archive = Archive(run, hub)
    commit = await archive.latest()
    ours = await archive.read(commit, _TOKENIZER_FILE, _TOKENIZER_LIMIT)
    theirs = (folder / TOKENIZER_FOLDER / _TOKENIZER_FILE).read_bytes()
    if json.loads(ours)["model"] != json.loads(theirs)["model"]:
        raise OperatorError(f"{folder} was prepared with another tokenizer than the run's; {_CURE}")
    if read_manifest(folder).examples and _TEMPLATE_FILE in await hub.files(run.repo, commit):
        ours = await archive.read(commit, _TEMPLATE_FILE, _TOKENIZER_LIMIT)
        file = folder / TOKENIZER_FOLDER / _TEMPLATE_FILE
        if not file.exists() or ours != file.read_bytes():
            raise OperatorError(
                f"{folder} was prepared with another chat template than the run's; {_CURE}"
            )


async def _check_rows(run: Run, data: Path, hub: Hub, scratch: Path) -> None:
    """Which rows of a frozen head train was settled at the launch, for the first data."""
    spec = run.spec
    if not spec.start_from or not spec.trainable.has_base:
        return
    scratch.mkdir(exist_ok=True)
    await fetch_base(spec, hub, run.repo, scratch / "model.safetensors")
    found = await asyncio.to_thread(
        find_untrained, parse_config(spec.model), spec.trainable, stored_weights(scratch), data
    )
    training = spec.lora.trainable_token_indices if spec.lora else None
    if training == ():  # The owner has said that none should.
        return
    if lacking := {k: v for k, v in found.written.items() if k not in (training or ())}:
        raise OperatorError(
            f"the new data trains {listed(lacking)}, whose row the base never trained and this run "
            "keeps frozen, so the model could not learn to write it; `node download` the model, "
            "and launch a run from it with this data"
        )


async def _publish_chat_settings(run: Run, tokenizer: Path, hub: Hub, scratch: Path) -> None:
    """The model must stop where the new data does, and have its template if it had none."""
    archive, files = Archive(run, hub), dict[str, bytes | Path]()
    present = await hub.files(run.repo, commit := await archive.latest())
    scratch.mkdir(exist_ok=True)
    for name in present.keys() & {GENERATION_FILE, CONFIG}:
        await hub.download(run.repo, commit, name, scratch / name, _TOKENIZER_LIMIT)
    if (settings := tuned_generation(scratch, tokenizer)) != tuned_generation(scratch, scratch):
        files[GENERATION_FILE] = encode_generation(settings)
    if _TEMPLATE_FILE not in present and (tokenizer / _TEMPLATE_FILE).exists():
        files[_TEMPLATE_FILE] = tokenizer / _TEMPLATE_FILE
    if files:
        await hub.commit(run.repo, files, "Follow the new data's chats")
