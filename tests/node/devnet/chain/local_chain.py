"""A chain server on loopback, mounted as the devnet mounts it, and real clients for it."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from aiohttp import web

from node.devnet.chain.server import ChainServer
from node.devnet.chain.substrate import DevnetSubstrate, register
from node.stores.ledger import Ledger
from protocol.base.interfaces import SubnetRules
from protocol.clients.chain import BittensorChain
from protocol.clients.wallet import address_of, create_throwaway

NETUID = 7
LAG = 2
RULES = SubnetRules(
    owner=address_of(bytes(32)),
    block_seconds=0.25,
    tempo=100,
    commitment_quota=1000,
    weights_rate_limit=20,
    immunity_period=10,
    commit_reveal=False,
)


def new_ledger(max_uids=256, seed=b"seed", **rules):
    rules = replace(RULES, **rules)
    return Ledger(rules, netuid=NETUID, finality_lag=LAG, max_uids=max_uids, seed=seed)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


class LocalChain:
    def __init__(self, folder, stack):
        self.folder = folder
        self.path = folder / "chain.json"
        self.port = 0
        self.stack = stack

    async def start(self, ledger):
        self.ledger = ledger
        self.server = ChainServer(ledger, self.path)
        app = web.Application(client_max_size=2**30)
        app.add_subapp("/chain", self.server.app)
        self.runner = web.AppRunner(app)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/chain"

    async def stop(self):
        await self.runner.cleanup()

    def wallet(self, name):
        return create_throwaway(self.folder, "test", name, name.encode().ljust(32))

    def hotkey(self, name):
        return self.wallet(name).hotkey.ss58_address

    async def client(self, name=None, netuid=NETUID, **options):
        wallet = self.wallet(name) if name else None
        substrate = DevnetSubstrate(self.url)
        return await self.stack.enter_async_context(
            BittensorChain(
                "local", netuid, wallet, cache=self.folder, substrate=substrate, **options
            )
        )

    async def join(self, name, validator=False, **options):
        await register(self.url, self.hotkey(name), validator=validator, **options)
        return await self.client(name)


@asynccontextmanager
async def local_chain(folder, **rules):
    async with AsyncExitStack() as stack:
        chain = LocalChain(folder, stack)
        await chain.start(new_ledger(**rules))
        stack.push_async_callback(chain.stop)
        yield chain
