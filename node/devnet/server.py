"""A devnet: the ledger and the Hub behind one port, kept in a home folder."""

import asyncio
import json
import logging
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Literal

import psutil
from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from node.devnet.chain.server import ChainServer, Hold
from node.devnet.hub.server import HubServer
from node.stores.ledger import Ledger
from node.system.home import Home, exclusive, write_secret
from node.system.host_names import own_names_only
from node.system.serving import bind, is_free, serving, url_of
from protocol.base import stored
from protocol.base.errors import InvalidError, OperatorError
from protocol.base.interfaces import SubnetRules
from protocol.base.schema import RepoId
from protocol.base.signing import digest_of
from protocol.base.tasks import cancel, in_background
from protocol.clients.wallet import Wallet, address_of, create_throwaway
from protocol.spec import MAX_COORDINATORS

log = logging.getLogger(__name__)

FORMAT = 1
DEVNET_NETUID = 1
ORGANIZATION = "devnet"
OWNER_USER = "subnet-owner"

BLOCK_SECONDS = 0.25
FINALITY_LAG = 1


class DevnetInfo(BaseModel):
    """What a devnet says of itself, in `devnet.json` and at `/devnet`."""

    id: str = Field(pattern="^[0-9a-f]{12}$")
    hub: str
    global_repo: RepoId | None

    @property
    def chain(self) -> str:
        return f"{self.hub}/chain"


def hub_user(hotkey: str) -> str:
    return f"peer-{hotkey[:12]}"


def hub_token(user: str) -> str:
    return f"devnet-{user}"


class _State(BaseModel):
    version: Literal[1] = 1
    secret: str
    port: int = 0
    global_repo: RepoId | None = None
    seats: list[str] = []
    """The names of the validators that have taken the coordinators' hotkeys, in order."""


class _SeatRequest(BaseModel):
    name: str = Field(max_length=200)


class _RunRequest(BaseModel):
    repo: RepoId
    proof: str


class Keys:
    """A run must name its coordinators before any validator exists, so the devnet makes their
    hotkeys, and hands them to the first validators that come. They guard nothing of value."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.path = home.devnet / "state.json"
        self.state = stored.load(_State, self.path) or _State(secret=os.urandom(32).hex())

    @property
    def id(self) -> str:
        return self.seed("id").hex()[:12]

    def seed(self, name: str) -> bytes:
        return bytes.fromhex(digest_of(f"{self.state.secret} {name}".encode()))

    def owner(self) -> Wallet:
        return create_throwaway(self._home.devnet, "wallet", "owner", self.seed("owner"))

    def coordinators(self, count: int) -> list[str]:
        return [address_of(self.seed(f"seat {rank}")) for rank in range(count)]


class Devnet:
    """Open it with `hosting`. Its chain is held until `start_clock`."""

    def __init__(self, home: Home, block_seconds: float | None) -> None:
        self.keys = Keys(home)
        self.url = ""
        self.hub = HubServer(home.devnet / "hub", {ORGANIZATION: OWNER_USER})
        self.chain = ChainServer(self._ledger(home, block_seconds), home.devnet / "ledger.json")
        self.hub.app.add_subapp("/chain", self.chain.app)
        self.hub.app.router.add_get("/devnet", self._describe)
        self.hub.app.router.add_post("/devnet/seat", self._give_seat)
        self.hub.app.router.add_post("/devnet/run", self._take_run)
        self._home = home
        self._ticking: list[asyncio.Task[None]] = []

    @property
    def info(self) -> DevnetInfo:
        return DevnetInfo(id=self.keys.id, hub=self.url, global_repo=self.keys.state.global_repo)

    def start_clock(self, hold: Hold | None = None) -> None:
        ticking = self.chain.run(self.chain.ledger.rules.block_seconds, hold)
        self._ticking.append(in_background("the devnet's chain", ticking))

    def set_run(self, repo: str) -> None:
        for hotkey in self.keys.coordinators(MAX_COORDINATORS):
            self.hub.grant(repo, hub_user(hotkey))
        self.keys.state.global_repo = repo
        stored.save(self.keys.state, self.keys.path)
        self.advertise()

    def advertise(self) -> None:
        """`devnet.json` appears only when there is a run to join."""
        if self.keys.state.global_repo:
            content = json.dumps({"version": FORMAT, **self.info.model_dump()}, indent=2)
            write_secret(self._home.devnet_file, f"{content}\n".encode())

    def take_seat(self, name: str) -> bytes | None:
        seats = self.keys.state.seats
        if name not in seats:
            if len(seats) == MAX_COORDINATORS:
                return None
            seats.append(name)
            stored.save(self.keys.state, self.keys.path)
        return self.keys.seed(f"seat {seats.index(name)}")

    async def stop(self) -> None:
        await cancel(*self._ticking)

    def _ledger(self, home: Home, block_seconds: float | None) -> Ledger:
        path = home.devnet / "ledger.json"
        if not path.exists():
            rules = SubnetRules(
                owner=address_of(self.keys.seed("owner")),
                block_seconds=block_seconds or BLOCK_SECONDS,
                tempo=100,
                commitment_quota=3100,
                weights_rate_limit=10,
                immunity_period=60_000,
                commit_reveal=False,
            )
            seed = self.keys.seed("chain")
            return Ledger(rules, netuid=DEVNET_NETUID, finality_lag=FINALITY_LAG, seed=seed)
        try:
            ledger = Ledger.load(path.read_bytes())
        except (InvalidError, OperatorError, ValueError) as error:
            raise OperatorError(
                f"the devnet's chain in {path} cannot be read ({error}); remove {home.devnet} to "
                "start a new devnet"
            ) from None
        if block_seconds not in (None, ledger.rules.block_seconds):
            raise OperatorError(
                f"this home's devnet has blocks of {ledger.rules.block_seconds} s; drop "
                "--block-seconds, or choose another --home"
            )
        return ledger

    async def _describe(self, _: web.Request) -> web.Response:
        return web.json_response(self.info.model_dump())

    async def _give_seat(self, request: web.Request) -> web.Response:
        try:
            seed = self.take_seat(_SeatRequest.model_validate_json(await request.read()).name)
        except ValidationError:
            raise web.HTTPBadRequest from None
        return web.json_response({"seed": seed.hex() if seed else None})

    async def _take_run(self, request: web.Request) -> web.Response:
        try:
            asked = _RunRequest.model_validate_json(await request.read())
        except ValidationError:
            raise web.HTTPBadRequest from None
        if asked.proof != self.keys.seed(f"run {asked.repo}").hex():
            raise web.HTTPForbidden
        self.set_run(asked.repo)
        return web.json_response({})


@asynccontextmanager
async def hosting(
    home: Home, address: tuple[str, int] | None = None, block_seconds: float | None = None
) -> AsyncIterator[Devnet]:
    """Start the home's devnet, or take it up where it stopped, on its last port if that is free."""
    async with AsyncExitStack() as stack:
        taken = f"a devnet is already running in {home.root}; use it, or choose another --home"
        stack.enter_context(exclusive(home.root / "devnet.lock", taken))
        home.devnet.mkdir(exist_ok=True, mode=0o700)
        home.devnet_file.unlink(missing_ok=True)
        home.private_file.unlink(missing_ok=True)
        devnet = Devnet(home, block_seconds)
        state = devnet.keys.state
        host, port = address or ("127.0.0.1", 0)
        if not port and is_free(host, state.port):
            port = state.port
        port = await stack.enter_async_context(_serving(devnet, host, port))
        stack.push_async_callback(devnet.stop)
        state.port = port
        stored.save(state, devnet.keys.path)
        devnet.url = url_of(_outward_address() if host == "0.0.0.0" else host, port)
        yield devnet


@asynccontextmanager
async def showing(home: Home) -> AsyncIterator[DevnetInfo]:
    """Serve a stopped devnet to one reader. It keeps no lock, so a node may start the devnet."""
    with exclusive(home.root / "devnet.lock", "the devnet is starting"):
        devnet = Devnet(home, None)
    async with _serving(devnet, "127.0.0.1", 0) as port:
        devnet.url = url_of("127.0.0.1", port)
        yield devnet.info


def _serving(devnet: Devnet, host: str, port: int) -> AbstractAsyncContextManager[int]:
    devnet.hub.app.middlewares.append(own_names_only(host, "--bind"))
    return serving(devnet.hub.app, bind(host, port, "--bind"))


def _outward_address() -> str:
    cards = psutil.net_if_addrs().values()
    found = (each.address for card in cards for each in card if each.family == socket.AF_INET)
    return next((address for address in found if not address.startswith("127.")), "127.0.0.1")
