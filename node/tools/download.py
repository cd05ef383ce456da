"""A run's published checkpoint, as a local folder."""

import logging
import shutil
from pathlib import Path

from node.system.backend import OpenBackend
from node.system.home import Home
from node.system.settings import Target
from protocol.base.errors import NotFoundError, OperatorError
from protocol.base.interfaces import Hub
from protocol.messages import Amendments, open_signed
from protocol.state.archive import FINAL_TAG, LAST_AMENDMENTS, Archive
from protocol.upgrade.run import read_any_run

log = logging.getLogger(__name__)


async def download(
    home: Home,
    target: Target,
    open_backend: OpenBackend,
    revision: str,
    folder: Path,
    adapter: bool = False,
) -> None:
    if folder.exists():
        raise OperatorError(f"{folder} exists; remove it, or choose another --out")
    async with open_backend(home, target) as backend:
        repo = await backend.repo()
        try:
            await save_checkpoint(backend.hub(None), repo, revision, folder.absolute(), adapter)
        except NotFoundError as error:
            flags = (
                "--revision" if target.in_home(home.root).is_private else "--repo and --revision"
            )
            raise OperatorError(f"{error}; check {flags}") from None


async def save_checkpoint(
    hub: Hub, repo: str, revision: str, folder: Path, adapter: bool = False
) -> None:
    """The files at the repo's top, as a whole model or else as an `adapter`. They replace the
    folder only once all of them are here."""
    from node.tools import merging  # It loads torch, which a refusal does not need.

    commit = await _resolve(hub, repo, revision)
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    files = await hub.files(repo, commit)
    if adapter:
        merging.check_adapter(files)
    for name, size in files.items():
        if "/" not in name and not name.startswith("."):
            await hub.download(repo, commit, name, draft / name, size)
    if adapter:
        merging.keep_adapter(draft)
    elif merging.has_base(files) or merging.is_custom(draft):
        await merging.make_whole(hub, repo, commit, draft)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)


async def _resolve(hub: Hub, repo: str, revision: str) -> str:
    """After a rollback, the repo has void weights until a coordinator has replaced them."""
    commit = await hub.resolve(repo, revision)
    latest = commit if revision == "main" else await hub.resolve(repo)
    try:
        amendments = await hub.read(repo, latest, LAST_AMENDMENTS, Amendments.LIMIT)
    except NotFoundError:
        return commit
    run = await read_any_run(hub, repo, latest)
    run.repo = repo  # it may be a copy
    run.amendments = open_signed(Amendments, amendments, run.id).message.entries
    archive = Archive(run, hub)
    if not run.is_void(number := (await archive.index(commit)).checkpoint):
        return commit
    if revision not in ("main", FINAL_TAG):
        log.warning("%s has the weights of round %d, which the owner rolled back", revision, number)
        return commit
    log.warning("the run was rolled back, so this is the checkpoint of round %d", run.origin.round)
    return await archive.tagged(run.origin.round)
