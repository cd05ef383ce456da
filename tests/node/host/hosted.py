"""A real host on loopback, with an empty repo in place of a run, and no validator."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from node.host.backend import join
from node.host.chain import create_ledger
from node.host.members import Members, invite
from node.host.membership import own_member
from node.host.serving import ledger_path, listening, open_own_run, open_server
from node.host.start import open_premises
from node.system.home import Home
from node.system.settings import RoleName
from protocol.base.tasks import cancel
from tests.protocol.clients.p2p.peers import free_port

REPO = "host/run"
BLOCK_SECONDS = 0.02


class Hosted:
    def __init__(self, folder, stack):
        self.folder, self.home = folder, Home.open(folder / "host")
        self.members = Members(self.home)
        self.stack = stack
        self._running = AsyncExitStack()
        stack.push_async_callback(self.stop)

    async def start(self, history_bytes=2**30):
        home, stack = self.home, self._running
        self.premises = stack.enter_context(open_premises(home, None, None))
        identity = self.premises.identity
        if identity.repo is None:
            owner = own_member(identity, "owner").hotkey
            create_ledger(ledger_path(home), owner, BLOCK_SECONDS, b"seed")
            identity.repo = REPO
            identity.save(home)
        self.server = open_server(home, identity, REPO, history_bytes)
        await self.server.chain.resume()
        await stack.enter_async_context(listening(home, self.server, self.premises.listener))
        stack.push_async_callback(cancel, asyncio.create_task(self.server.chain.run()))

    async def stop(self):
        await self._running.aclose()

    def invite(self, name, role=RoleName.MINER, hours=1):
        return invite(self.home, name, role, hours)

    def joining(self, invitation, home):
        return join(Home.open(self.folder / home), invitation, wait=False)

    async def guest(self, name, role=RoleName.MINER):
        return await self.stack.enter_async_context(self.joining(self.invite(name, role), name))

    async def owner(self):
        return await self.stack.enter_async_context(open_own_run(self.home, "owner"))


@asynccontextmanager
async def hosted_in(folder, **options):
    async with asyncio.timeout(60), AsyncExitStack() as stack:
        hosted = Hosted(folder, stack)
        with open_premises(hosted.home, ("127.0.0.1", free_port()), None):
            pass
        await hosted.start(**options)
        yield hosted


async def chain_of(backend):
    async with backend.chain("private", 0, None) as chain:
        return chain


async def hotkey_of(backend, role=RoleName.MINER):
    return (await backend.wallet(None, role)).hotkey.ss58_address
