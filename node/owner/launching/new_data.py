"""Uploading another corpus for a run that is under way."""

import asyncio
import hashlib
import json
from pathlib import Path

from node.owner.data.folder import TOKENIZER_FOLDER, is_prepared, read_manifest
from node.owner.launching.corpus import prepare_data, train_rows
from node.owner.launching.launch import revise
from node.owner.launching.run_repo import check_folder, upload_data
from protocol.base.errors import OperatorError
from protocol.base.interfaces import Hub
from protocol.messages.amendments import NewData
from protocol.run import Run
from protocol.state.archive import Archive
from protocol.state.shard_cache import open_corpus
from protocol.training.data.shards import MANIFEST_FILE

_TOKENIZER_FILE = "tokenizer.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_LIMIT = 2**27
_CURE = "fetch that with `node download --out FOLDER`, and prepare the data with --tokenizer FOLDER"


async def upload_new_data(run: Run, folder: Path, hub: Hub, scratch: Path) -> NewData:
    """Into a repo of its own, since audits and `node pages` still read the old shards."""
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
    digest = hashlib.sha256((folder / MANIFEST_FILE).read_bytes()).hexdigest()
    owner, name = run.repo.split("/")
    repo = f"{owner}/{name[:80]}-data-{digest[:8]}"
    chunks = await upload_data(hub, revise(spec, data={"repo": repo}), folder, scratch)
    rows = train_rows(spec, folder) if run.spec.data.rows else None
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
