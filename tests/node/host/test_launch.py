"""A host launches its run once, and goes on with it ever after."""

import asyncio
from contextlib import asynccontextmanager

import pytest
import torch
from safetensors.torch import load
from torch import nn

from node import api
from node.backends import amend
from node.host.backend import join
from node.host.hosting import HostSettings, serving_run
from node.host.identity import Identity
from node.host.members import Members, invite
from node.host.mirror import Mirror
from node.host.roll import read_coordinator_warning
from node.host.serving import open_own_run
from node.host.start import open_premises
from node.owner.launching.launch import revise
from node.system.backend import find_run
from node.system.home import Home
from node.system.settings import RoleName, Target, WalletChoice
from protocol.base.errors import OperatorError
from protocol.base.tasks import cancel
from protocol.clients.hub import HuggingFaceHub
from protocol.state.archive import INDEX, Archive, Index
from tests.protocol.clients.p2p.peers import free_port
from tests.rig.hub import serve_hub


@asynccontextmanager
async def hosting(home, spec, address=None, **settings):
    with open_premises(home, address, None) as premises:
        async with serving_run(premises, HostSettings(spec, **settings)) as server:
            blocks = asyncio.create_task(server.chain.run())
            try:
                yield server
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


async def test_a_restart_keeps_the_mirror_and_the_history_until_it_is_told_otherwise(tmp_path):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml", name="ours")
    home, seen = Home.open(tmp_path / "host"), []
    for settings in ({"mirror": "ada/copy", "history_gb": 0.0}, {}, {"mirror": ""}, {}):
        async with hosting(home, spec, ("127.0.0.1", free_port()), **settings) as server:
            seen.append((Identity.find(home).mirror, server.files._history_bytes))
    assert seen == [("ada/copy", 0), ("ada/copy", 0), (None, 0), (None, 0)]


async def test_the_mirror_of_a_custom_model_has_its_frozen_and_tied_tensors(tmp_path):
    model = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), tied := nn.Linear(3, 3), tied)
    spec, home = api.write_spec(model, tmp_path / "run.yaml"), Home.open(tmp_path / "host")
    async with (
        hosting(home, spec, ("127.0.0.1", free_port())) as server,
        open_own_run(home, "owner") as backend,
        serve_hub(tmp_path / "hub") as (_, url),
    ):
        run = await find_run(home, hub := backend.hub(None), await backend.repo())
        await hub.commit(run.repo, {INDEX: Index(final=True).model_dump_json().encode()}, "End")
        real, archive = HuggingFaceHub(url, "devnet-ada"), Archive(run, hub)
        ours = await archive.read(await archive.latest(), "model.safetensors", 10**6)

        await Mirror(server.files, archive, real, "ada/copy", tmp_path / "scratch").copy_if_due()

        final = await real.resolve("ada/copy", "final")
        copied = load(await real.read("ada/copy", final, "model.safetensors", 10**6))
        assert await archive.read(await archive.latest(), "model.safetensors", 10**6) == ours
    torch.testing.assert_close(copied, dict(model.state_dict()))


async def test_a_rollback_keeps_its_target_on_a_host_with_no_room_for_history(tmp_path):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml", name="ours")
    home = Home.open(tmp_path / "host")
    async with (
        hosting(home, spec, ("127.0.0.1", free_port()), history_gb=0.0),
        open_own_run(home, "owner") as backend,
    ):
        changes = {"successor": None, "take_over_from": None}
        await amend(home, changes | {"min_version": "0.0.1"}, 900, Target(), WalletChoice())
        said = await amend(home, changes | {"rollback": 0}, None, Target(), WalletChoice())
        hub, repo = backend.hub(None), await backend.repo()
        await hub.commit(repo, {"model.safetensors": b"void"}, "Round 1")

        assert "from round 2" in said
        target = await hub.resolve(repo, "ours.0.0")
        assert await hub.read(repo, target, "model.safetensors", 10**6) != b"void"


async def test_revoking_says_when_the_quorum_is_broken_and_how_to_mend_it(tmp_path):
    spec = api.write_spec(nn.Linear(3, 2), tmp_path / "run.yaml", name="ours")
    home, members = Home.open(tmp_path / "host"), Members(Home(tmp_path / "host"))
    async with hosting(home, spec, ("127.0.0.1", free_port())):
        for name in ("val", "vic"):
            invitation = invite(home, name, RoleName.VALIDATOR, 1)
            run = await run_seen_with(invitation, Home.open(tmp_path / name))
        changes = {"successor": None, "take_over_from": None}
        changes["coordinators"] = ours, val, _ = [*run.spec.coordinators, *members.joined()]
        await amend(home, changes, None, Target(), WalletChoice())
        assert await read_coordinator_warning(home) is None
        members.revoke("vic")
        warning = await read_coordinator_warning(home)
        assert "quorum" not in warning and warning.endswith(f"--coordinators {ours},{val}")

    members.revoke("val")
    warning = await read_coordinator_warning(home)
    assert "quorum is broken" in warning and warning.endswith(f"--coordinators {ours}")
