"""A real devnet with a run, and a validator that does nothing but dial back."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from node.devnet.client import DevnetVenue
from node.devnet.owner import ensure_run
from node.devnet.server import Devnet, hosting
from node.devnet.substrate import register
from node.doctor.examination import CHECKS, Examination
from node.home import Home
from node.monitor.redaction import redact
from node.settings import NodeSettings, RoleName, Target, WalletChoice
from node.venue import find_run
from protocol.commitments import Commitment
from protocol.peer import Peer, PeerSettings, Ports
from protocol.swarm.p2p import open_transport
from protocol.swarm.requests import Kind
from protocol.wallet import create_throwaway
from validator.dialback import DialBack


@dataclass
class Clinic:
    home: Home
    devnet: Devnet
    validator: Peer
    settings: NodeSettings
    """Of a registered miner with nothing wrong."""

    async def examine(self, **changes):
        # A new one, so that no test uses up another's allowance.
        answer = DialBack(self.validator.ports.transport).answer
        self.validator.messenger.on(Kind.DIAL_BACK, answer)
        findings = await Examination(replace(self.settings, **changes), lambda _: None).run()
        assert sorted(each.check for each in findings) == sorted(CHECKS)
        assert all(redact(each.text) == each.text for each in findings)
        return {each.check: each for each in findings}


@asynccontextmanager
async def open_clinic(folder):
    home = Home.open(folder / "devnet")
    async with hosting(home) as devnet:
        await ensure_run(home, devnet, None)
        venue = DevnetVenue(home, devnet.info)
        wallet = await venue.wallet(WalletChoice(), RoleName.VALIDATOR)
        hub = venue.hub(wallet)
        run = await find_run(home, hub, await venue.repo())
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
            venue.chain(run.network, run.netuid, wallet) as chain,
            open_transport(wallet.hotkey, folder / "identity") as transport,
        ):
            ports = Ports(wallet.hotkey, chain, hub, transport)
            peer = Peer(run, await chain.rules(), ports, PeerSettings(folder / "state", None))
            await peer.messenger.serve()
            await chain.commit(Commitment(**vars(transport.address), repo=None).encode(run.id))
            yield Clinic(home, devnet, peer, settings)
