"""Finding a devnet, and getting from it what a real network leaves to the operator: a registered
hotkey and a Hub account."""

import asyncio
import ipaddress
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from enum import Enum, auto
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic import ValidationError

from node.devnet.info import DEVNET_NETUID, DevnetInfo, hub_token, hub_user
from node.devnet.server import Keys, hosting
from node.devnet.substrate import DevnetSubstrate, register
from node.system.home import Home, TakenError
from node.system.keys import open_choice
from node.system.settings import RoleName, WalletChoice
from protocol.base.errors import OperatorError, RefusedError, UnavailableError
from protocol.base.interfaces import Hub
from protocol.base.retry import retry
from protocol.clients.chain import BittensorChain
from protocol.clients.hub import HuggingFaceHub
from protocol.clients.wallet import Wallet, create_throwaway

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
PATIENCE_SECONDS = 10.0


class IfAbsent(Enum):
    WAIT = auto()
    START = auto()
    """With the demo's run if it has none, and with its clock running."""
    OPEN = auto()
    """Serve what is on disk, with the clock standing still."""


class DevnetBackend:
    def __init__(self, home: Home, info: DevnetInfo, repo: str | None = None) -> None:
        self._home = home
        self._info = info
        self._repo = repo or info.global_repo

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self._info.hub).hostname or ""
        with suppress(ValueError):
            return ipaddress.ip_address(host).is_loopback
        return host == "localhost"

    async def repo(self) -> str:
        if self._repo is None:
            raise OperatorError("this devnet has no run; start one with `node launch run.yaml`")
        return self._repo

    async def wallet(self, choice: WalletChoice, role: RoleName) -> Wallet:
        if choice.is_given:
            return open_choice(choice)
        name, is_validator = choice.hotkey or role.value, role is RoleName.VALIDATOR
        folder = self._home.throwaways / self._info.id
        seed = None
        if is_validator and not (folder / "hotkeys" / name).exists():
            seat = await ask(
                self._info.hub, "/devnet/seat", {"name": f"{name} {self._home.root}"[:200]}
            )
            seed = bytes.fromhex(seat["seed"]) if seat["seed"] else None
        wallet = create_throwaway(folder.parent, folder.name, name, seed)

        async def attempt() -> None:
            try:
                await register(self._info.chain, wallet.hotkey.ss58_address, validator=is_validator)
            except RefusedError as error:
                raise OperatorError(f"the devnet will not register us: {error}") from None

        await retry("register on the devnet", attempt, 1.0, None)
        return wallet

    def hub(self, wallet: Wallet | None) -> Hub:
        token = hub_token(hub_user(wallet.hotkey.ss58_address)) if wallet else None
        return HuggingFaceHub(self._info.hub, token, patience=PATIENCE_SECONDS)

    def chain(self, network: str, netuid: int, wallet: Wallet | None) -> BittensorChain:
        substrate = DevnetSubstrate(self._info.chain)
        return BittensorChain(
            "local",
            DEVNET_NETUID,
            wallet,
            cache=self._home.cache,
            substrate=substrate,
            timeout=PATIENCE_SECONDS,
        )


async def ask(url: str, path: str, body: dict[str, str] | None = None) -> Any:
    timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
    method = "GET" if body is None else "POST"
    try:
        async with aiohttp.request(method, url + path, json=body, timeout=timeout) as response:
            response.raise_for_status()
            return await response.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise UnavailableError(f"no devnet answers at {url} ({type(error).__name__})") from None


@asynccontextmanager
async def reach_devnet(
    home: Home, url: str | None, if_absent: IfAbsent
) -> AsyncIterator[DevnetInfo]:
    if url is not None and urlsplit(url).scheme != "http":
        raise OperatorError(f"--devnet {url!r} is no devnet's URL; write it as http://HOST:PORT")
    waiting = False
    async with AsyncExitStack() as stack:
        while (info := await _find(home, url) or await _find_opened(home, url, if_absent)) is None:
            if url is None and if_absent is not IfAbsent.WAIT:
                with suppress(TakenError):  # another process is just starting it
                    info = await stack.enter_async_context(_own_devnet(home, if_absent))
                    break
            elif if_absent is IfAbsent.OPEN:
                raise OperatorError(f"no devnet answers at {url}; check --devnet")
            if not waiting:
                cure = "`node devnet` or `node run --role validator` starts one"
                log.info("waiting for a devnet at %s; %s", url or home.root, cure)
                waiting = True
            await asyncio.sleep(POLL_SECONDS)
        yield info


@asynccontextmanager
async def _own_devnet(home: Home, if_absent: IfAbsent) -> AsyncIterator[DevnetInfo]:
    if if_absent is IfAbsent.OPEN and not home.devnet.exists():
        raise OperatorError(
            f"{home.root} has no devnet; name a run with --repo, or start one with `node demo`"
        )
    async with hosting(home) as devnet:
        if if_absent is IfAbsent.START:
            from node.devnet.owner import ensure_run  # it needs torch; most commands do not

            await ensure_run(home, devnet, None)
            devnet.start_clock()
            devnet.advertise()
            log.info("started a devnet at %s; it ends when this node does", devnet.url)
        yield devnet.info


async def _find_opened(home: Home, url: str | None, if_absent: IfAbsent) -> DevnetInfo | None:
    """A stopped devnet that another reader serves. It is not advertised, lest a node join it."""
    if url is not None or if_absent is not IfAbsent.OPEN:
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
