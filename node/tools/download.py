"""A run's published checkpoint, as a local folder."""

import shutil
from pathlib import Path

from node.system.backend import OpenBackend
from node.system.home import Home
from node.system.settings import Target
from protocol.base.errors import NotFoundError, OperatorError
from protocol.base.interfaces import Hub


async def download(
    home: Home, target: Target, open_backend: OpenBackend, revision: str, folder: Path
) -> None:
    if folder.exists():
        raise OperatorError(f"{folder} exists; remove it, or choose another --out")
    async with open_backend(home, target) as backend:
        repo = await backend.repo()
        try:
            await save_checkpoint(backend.hub(None), repo, revision, folder.absolute())
        except NotFoundError as error:
            raise OperatorError(f"{error}; check --repo and --revision") from None


async def save_checkpoint(hub: Hub, repo: str, revision: str, folder: Path) -> None:
    """The files at the repo's top. They replace the folder only once all of them are here."""
    commit = await hub.resolve(repo, revision)
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    for name, size in (await hub.files(repo, commit)).items():
        if "/" not in name and not name.startswith("."):
            await hub.download(repo, commit, name, draft / name, size)
    shutil.rmtree(folder, ignore_errors=True)
    draft.rename(folder)
