"""A run's published checkpoint, as a local folder."""

import shutil
from pathlib import Path

from node.system.backend import OpenBackend
from node.system.home import Home
from node.system.settings import Target
from protocol.base.errors import NotFoundError, OperatorError
from protocol.base.interfaces import Hub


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
            raise OperatorError(f"{error}; check --repo and --revision") from None


async def save_checkpoint(
    hub: Hub, repo: str, revision: str, folder: Path, adapter: bool = False
) -> None:
    """The files at the repo's top, as a whole model or else as an `adapter`. They replace the
    folder only once all of them are here."""
    from node.tools import merging  # It loads torch, which a refusal does not need.

    commit = await hub.resolve(repo, revision)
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
