"""Getting a run's Hub repo ready for round 0: claiming it, and uploading the corpus."""

import asyncio
import logging
import math
from functools import partial
from pathlib import Path

from node.owner.data.folder import read_manifest
from protocol.base.errors import NotFoundError, OperatorError
from protocol.base.interfaces import Hub
from protocol.base.retry import retry
from protocol.spec import RunSpec
from protocol.state import archive
from protocol.training.data.chunks import CHUNKS_FILE, write_chunks
from protocol.training.data.shards import DATA_FOLDER, MANIFEST_FILE

log = logging.getLogger(__name__)

ATTEMPTS = 6
FILES_A_FOLDER = 10_000
FILES_A_COMMIT = 100
MOST_DATA_COMMITS = 25
"""A fast link could make more of them than the Hub allows in an hour."""


async def check_sharing(hub: Hub, spec: RunSpec) -> None:
    """Only an organization can let other accounts write to its repo."""
    user = await retry("name our Hub account", hub.whoami, 2.0, ATTEMPTS)
    if str(spec.repo).partition("/")[0].lower() != user.lower():
        return
    problem = f"{spec.repo} is a personal repo, to which only {user}'s own tokens can write"
    if len(spec.coordinators) > 1:
        raise OperatorError(
            f"{problem}, and each of {len(spec.coordinators)} coordinators must; create an "
            "organization on the Hub, add their accounts to it, and name a repo of that"
        )
    log.warning("%s. A coordinator with another account will not be able to publish", problem)


def check_folder(data: Path) -> None:
    shards, room = len(read_manifest(data).shards), FILES_A_FOLDER - 2
    if shards > room:
        raise OperatorError(
            f"the corpus has {shards:,} shards, and a folder on the Hub has room for {room:,}; "
            "prepare it again with a larger --shard-tokens"
        )


async def claim(hub: Hub, repo: str) -> None:
    async def attempt() -> None:
        await hub.create(repo)
        try:
            taken = archive.SPEC in await hub.files(repo, await hub.resolve(repo))
        except NotFoundError:
            return
        if taken:
            raise OperatorError(f"{repo} holds a run already; choose another name or repo")

    await retry("create the run's repo", attempt, 2.0, ATTEMPTS)


async def upload_data(hub: Hub, spec: RunSpec, folder: Path, scratch: Path) -> str:
    """Returns the spec's `data.chunks`."""
    repo, manifest = str(spec.data.repo or spec.repo), read_manifest(folder)
    await retry("create the data's repo", lambda: hub.create(repo), 2.0, ATTEMPTS)
    paths = [folder / shard.file for shard in manifest.shards]
    paths.append(scratch / CHUNKS_FILE)
    chunks = await asyncio.to_thread(write_chunks, manifest, folder, paths[-1])
    paths.append(folder / MANIFEST_FILE)
    size = max(FILES_A_COMMIT, math.ceil(len(paths) / MOST_DATA_COMMITS))
    for start in range(0, len(paths), size):
        files = {f"{DATA_FOLDER}/{path.name}": path for path in paths[start : start + size]}
        log.info("uploading data: files %d to %d of %d", start + 1, start + len(files), len(paths))
        await retry("upload", partial(hub.commit, repo, files, "Add token shards"), 2.0, ATTEMPTS)
    return chunks
