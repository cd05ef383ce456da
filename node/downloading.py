"""A run's published checkpoint, as a local folder."""

import shutil
from pathlib import Path

from node.devnet.client import IfAbsent
from node.home import Home
from node.settings import Target
from node.venue import open_venue
from protocol.errors import NotFoundError, OperatorError
from protocol.ports import Hub


async def download(home: Home, target: Target, revision: str, folder: Path) -> None:
    if folder.exists():
        raise OperatorError(f"{folder} exists; remove it, or choose another --out")
    async with open_venue(home, target, IfAbsent.OPEN) as venue:
        repo = await venue.repo()
        try:
            await save_checkpoint(venue.hub(None), repo, revision, folder.absolute())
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
