"""A private run's host, as commit 5f385f9 left it after two rounds with its guest ann.

`host.tar.xz` has that home without its validator's folder, the spec, and an unused invitation.
"""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from node.api import open_run
from node.cli.upgrading import upgrade
from node.host.backend import join
from node.host.hosting import HostSettings, serving_run
from node.host.invitation import Invitation
from node.host.members import Members
from node.host.start import open_premises
from node.owner.spec_file import load_spec
from node.system.backend import find_run
from node.system.home import Home
from node.system.settings import Target, WalletChoice
from protocol.base.errors import OperatorError
from protocol.base.tasks import cancel, in_background
from tests.protocol.clients.p2p.peers import free_port


@pytest.fixture
def home(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("host.tar.xz"), tmp_path)
    members = tmp_path / "home/host/members.json"  # whose invitation has long expired
    members.write_text(re.sub(r'("expires\w*": )[\d.]+', r"\g<1>9999999999", members.read_text()))
    return Home.open(tmp_path / "home")


def stored(home):
    return {path: path.read_bytes() for path in home.host.rglob("*") if path.is_file()}


def read(home):
    with open_run(home=home.root) as run:
        weights = {name: tensor.tolist() for name, tensor in run.weights().items()}
        return run.last_round(), run.round(2), weights


async def test_a_host_is_refused_until_its_upgrade_and_then_serves_its_guests(home, tmp_path):
    settings = HostSettings(load_spec(tmp_path / "run.yaml"))
    address, guests = ("127.0.0.1", free_port()), Members(home).joined()
    refused = pytest.raises(OperatorError, match="`node upgrade`")
    with open_premises(home, address, None) as premises, refused:
        async with serving_run(premises, settings):
            pass
    before = read(home)

    assert "Miners go on with muon" in await upgrade(home, Target(), WalletChoice())

    assert read(home) == before and before[1].verdicts[1].code == "merged"
    assert Members(home).joined() == guests != {}
    files = stored(home)
    assert "nothing was changed" in await upgrade(home, Target(), WalletChoice())
    assert stored(home) == files
    with open_premises(home, address, None) as premises:
        async with serving_run(premises, settings) as server:
            blocks = in_background("the chain", server.chain.run())
            invitation = Invitation.parse((tmp_path / "invitation.txt").read_text().strip())
            invitation = replace(invitation, addresses=premises.identity.addresses)
            async with join(
                guest := Home.open(tmp_path / "bob"), invitation, wait=False
            ) as backend:
                run = await find_run(guest, backend.hub(None), await backend.repo())
            await cancel(blocks)
        assert (run.genesis.message.round, run.spec.inner.optimizer) == (2, "muon")
        with pytest.raises(OperatorError, match="another spec"):
            other = HostSettings(settings.spec.model_copy(update={"seed": 1}))
            async with serving_run(premises, other):
                pass
