"""The `Backend` of a devnet. It also supplies what a real network leaves to the operator: a
registered hotkey and a Hub account."""

from typing import Any
from urllib.parse import urlsplit

import aiohttp

from node.devnet.chain.substrate import DevnetSubstrate, register
from node.devnet.server import DEVNET_NETUID, OWNER_USER, DevnetInfo, Keys, hub_token, hub_user
from node.system.home import Home
from node.system.keys import open_choice
from node.system.settings import RoleName, WalletChoice, is_loopback
from protocol.base.errors import OperatorError, RefusedError, UnavailableError
from protocol.base.interfaces import Hub
from protocol.base.retry import retry
from protocol.clients.chain import BittensorChain
from protocol.clients.hub import HuggingFaceHub
from protocol.clients.wallet import Wallet, create_throwaway

PATIENCE_SECONDS = 10.0


class DevnetBackend:
    guard = None

    def __init__(self, home: Home, info: DevnetInfo, repo: str | None = None) -> None:
        self._home = home
        self._info = info
        self._repo = repo or info.global_repo

    @property
    def is_loopback(self) -> bool:
        return is_loopback(urlsplit(self._info.hub).hostname)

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


class OwnerBackend(DevnetBackend):
    """The home's own devnet, with the wallet and the Hub account of its subnet's owner."""

    async def wallet(self, choice: WalletChoice, role: RoleName) -> Wallet:
        return Keys(self._home).owner()

    def hub(self, wallet: Wallet | None) -> Hub:
        return owner_hub(self._info)


def owner_hub(info: DevnetInfo) -> Hub:
    return HuggingFaceHub(info.hub, hub_token(OWNER_USER))


async def ask(url: str, path: str, body: dict[str, str] | None = None) -> Any:
    timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
    method = "GET" if body is None else "POST"
    try:
        async with aiohttp.request(method, url + path, json=body, timeout=timeout) as response:
            response.raise_for_status()
            return await response.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise UnavailableError(f"no devnet answers at {url} ({type(error).__name__})") from None
