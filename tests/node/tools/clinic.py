"""A real devnet with a run, and a validator that does nothing but dial back."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from node.backends import open_backend
from node.devnet.chain.substrate import register
from node.devnet.client import DevnetBackend
from node.devnet.owner import ensure_run
from node.devnet.server import Devnet, hosting
from node.system.backend import find_run
from node.system.home import Home
from node.system.redaction import redact
from node.system.settings import NodeSettings, RoleName, Target, WalletChoice
from node.tools.doctor import CHECKS, Examination
from protocol.clients.p2p import open_transport
from protocol.clients.wallet import create_throwaway
from protocol.commitments import Commitment
from protocol.peer import Clients, Peer, PeerSettings
from protocol.swarm.requests import Kind
from validator.judging.dial_back import DialBack


@dataclass
class Clinic:
    home: Home
    devnet: Devnet
    validator: Peer
    settings: NodeSettings
    """Of a registered miner with nothing wrong."""

    async def examine(self, **changes):
        # A new one, so that no test uses up another's allowance.
        answer = DialBack(self.validator.clients.transport).answer
        self.validator.rpc.on(Kind.DIAL_BACK, answer)
        findings = await Examination(
            replace(self.settings, **changes), open_backend, lambda _: None
        ).run()
        assert sorted(each.check for each in findings) == sorted(CHECKS)
        assert all(redact(each.text) == each.text for each in findings)
        return {each.check: each for each in findings}


@asynccontextmanager
async def open_clinic(folder):
    home = Home.open(folder / "devnet")
    async with hosting(home) as devnet:
        await ensure_run(home, devnet, None)
        backend = DevnetBackend(home, devnet.info)
        wallet = await backend.wallet(WalletChoice(), RoleName.VALIDATOR)
        hub = backend.hub(wallet)
        run = await find_run(home, hub, await backend.repo())
        miner = create_throwaway(folder / "wallets", "mine", "default")
        await register(devnet.info.chain, miner.hotkey.ss58_address, validator=False)
        settings = NodeSettings(
            RoleName.MINER,
            folder / "miner",
            Target(devnet=devnet.url),
            WalletChoice("mine", path=folder / "wallets"),
            data_cache_gb=0.01,
        )
        async with (
            backend.chain(run.network, run.netuid, wallet) as chain,
            open_transport(wallet.hotkey, folder / "identity") as transport,
        ):
            ports = Clients(wallet.hotkey, chain, hub, transport)
            peer = Peer(run, await chain.rules(), ports, PeerSettings(folder / "state", None))
            await peer.rpc.serve()
            await chain.commit(Commitment(**vars(transport.address), repo=None).encode(run))
            yield Clinic(home, devnet, peer, settings)
