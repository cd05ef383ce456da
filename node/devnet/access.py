"""Finding a devnet that is up, or bringing up the home's own, and opening a `Backend` on it."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from enum import Enum, auto
from urllib.parse import urlsplit

from pydantic import ValidationError

from node.devnet.chain.substrate import register
from node.devnet.client import DevnetBackend, OwnerBackend, ask
from node.devnet.server import DevnetInfo, Keys, hosting, showing
from node.stores.repos import HubError, Repo
from node.system.home import Home, TakenError
from node.system.settings import Target
from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.state.archive import SPEC
from protocol.upgrade.run import is_old, upgrade_needed

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2


class IfAbsent(Enum):
    """What to do when the home's devnet is not up."""

    WAIT = auto()
    START = auto()
    """With the demo's run if it has none, and with its clock running."""
    OPEN = auto()
    """Serve what is on disk, with the clock standing still."""
    SHOW = auto()
    """Like `OPEN`, but takes no lock, so that a node can still start the devnet."""


_STANDING = (IfAbsent.OPEN, IfAbsent.SHOW)


@asynccontextmanager
async def open_devnet(
    home: Home, target: Target, if_absent: IfAbsent = IfAbsent.WAIT
) -> AsyncIterator[DevnetBackend]:
    if target.network or target.netuid is not None:
        raise OperatorError("--devnet names its own chain; drop --network and --netuid")
    async with reach_devnet(home, target.devnet, if_absent) as info:
        yield DevnetBackend(home, info, target.repo)


@asynccontextmanager
async def open_devnet_as_owner(home: Home) -> AsyncIterator[OwnerBackend]:
    """Only a registered hotkey can write a commitment. On a real subnet the owner's is UID 0."""
    async with reach_devnet(home, None, IfAbsent.OPEN) as info:
        await register(info.chain, Keys(home).owner().hotkey.ss58_address, validator=False)
        yield OwnerBackend(home, info)


@asynccontextmanager
async def reach_devnet(
    home: Home, url: str | None, if_absent: IfAbsent
) -> AsyncIterator[DevnetInfo]:
    if url is not None and urlsplit(url).scheme != "http":
        raise OperatorError(f"--devnet {url!r} is no devnet's URL; write it as http://HOST:PORT")
    if url is None and if_absent not in _STANDING:
        check_run_is_current(home)
    waiting = False
    async with AsyncExitStack() as stack:
        while (info := await _find(home, url) or await _find_opened(home, url, if_absent)) is None:
            if url is None and if_absent is not IfAbsent.WAIT:
                with suppress(TakenError):  # another process is just starting it
                    info = await stack.enter_async_context(_own_devnet(home, if_absent))
                    break
            elif if_absent in _STANDING:
                raise OperatorError(f"no devnet answers at {url}; check --devnet")
            if not waiting:
                cure = "`node devnet` or `node run --role validator` starts one"
                log.info("waiting for a devnet at %s; %s", url or home.root, cure)
                waiting = True
            await asyncio.sleep(POLL_SECONDS)
        yield info


def check_run_is_current(home: Home) -> None:
    """Reads the run from disk, because a devnet with an outdated run refuses to start, and a node
    would wait for it for ever."""
    if (name := Keys(home).state.global_repo) is None:
        return
    with suppress(HubError, KeyError, OSError, InvalidError):  # whoever serves it reports those
        repo = Repo(home.devnet / "hub" / name)
        spec = repo.read(repo.resolve("main")).files[SPEC]
        if is_old(repo.blob_path(spec.sha256).read_bytes()):
            raise OperatorError(upgrade_needed(name))


async def running_devnet(home: Home) -> DevnetInfo | None:
    return await _find(home, None)


@asynccontextmanager
async def _own_devnet(home: Home, if_absent: IfAbsent) -> AsyncIterator[DevnetInfo]:
    if if_absent in _STANDING and not home.devnet.exists():
        raise OperatorError(
            f"{home.root} has no devnet; name a run with --repo, or start one with `node demo`"
        )
    if if_absent is IfAbsent.SHOW:
        async with showing(home) as info:
            yield info
        return
    async with hosting(home) as devnet:
        if if_absent is IfAbsent.START:
            from node.devnet.owner import ensure_run  # it needs torch; most commands do not

            await ensure_run(home, devnet, None)
            devnet.start_clock()
            devnet.advertise()
            log.info("started a devnet at %s; it ends when this node does", devnet.url)
        yield devnet.info


async def _find_opened(home: Home, url: str | None, if_absent: IfAbsent) -> DevnetInfo | None:
    """A stopped devnet that another command serves. It is not advertised, lest a node join it."""
    if url is not None or if_absent not in _STANDING:
        return None
    keys = Keys(home)
    info = await _find(home, f"http://127.0.0.1:{keys.state.port}") if keys.state.port else None
    return info if info and info.id == keys.id else None


async def _find(home: Home, url: str | None) -> DevnetInfo | None:
    try:
        written = None if url else DevnetInfo.model_validate_json(home.devnet_file.read_bytes())
        url = written.hub if written else str(url).rstrip("/")
        info = DevnetInfo.model_validate(await ask(url, "/devnet"))
    except (OSError, ValidationError, UnavailableError):
        return None
    # A port that a stopped devnet left may have passed to another home's.
    if (written and written.id != info.id) or info.global_repo is None:
        return None
    return info.model_copy(update={"hub": url})
