"""A host launches its run once, and goes on with it ever after."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from torch import nn

from node import api
from node.cli.backends import amend
from node.host.backend import join
from node.host.hosting import HostSettings, serving_run
from node.host.members import invite
from node.host.start import open_premises
from node.owner.launching.launch import revise
from node.system.backend import find_run
from node.system.home import Home
from node.system.settings import RoleName, Target, WalletChoice
from protocol.base.errors import OperatorError
from protocol.base.tasks import cancel
from tests.protocol.clients.p2p.peers import free_port


@asynccontextmanager
async def hosting(home, spec, address=None, **settings):
    with open_premises(home, address, None) as premises:
        async with serving_run(premises, HostSettings(spec, **settings)) as server:
            blocks = asyncio.create_task(server.chain.run())
            try:
                yield
            finally:
                await cancel(blocks)


async def run_seen_with(invitation, home):
    async with join(home, invitation, wait=False) as backend:
        return await find_run(home, backend.hub(None), await backend.repo())


async def test_a_restart_keeps_the_run_and_the_address_and_refuses_another_spec(tmp_path):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml", name="ours")
    home, guest = Home.open(tmp_path / "host"), Home.open(tmp_path / "guest")
    unfinished = revise(spec, start_from=str(tmp_path / "guest"))
    with pytest.raises(OperatorError, match="cannot start from"):
        async with hosting(home, unfinished, ("127.0.0.1", free_port())):
            pass

    invitation = invite(home, "ada", RoleName.MINER, 1)
    async with hosting(home, spec, round_seconds=20):
        first = await run_seen_with(invitation, guest)
        changes = {"data": tmp_path, "successor": None, "take_over_from": None}
        with pytest.raises(OperatorError, match="members bring their own data"):
            await amend(home, changes, None, Target(), WalletChoice())
    for given in (spec, None):
        async with hosting(home, given, round_seconds=20):
            assert (await run_seen_with(invitation, guest)).id == first.id

    assert (first.repo, first.network) == ("host/ours", "private")
    with pytest.raises(OperatorError, match="launched from another spec; drop --run"):
        async with hosting(home, revise(spec, seed=1)):
            pass
    with pytest.raises(OperatorError, match="has rounds of 20 s"):
        async with hosting(home, spec, round_seconds=10):
            pass
