import socket
from dataclasses import replace

import pytest
import pytest_asyncio

from node.app.checks.findings import Level
from node.devnet.chain.substrate import register
from node.devnet.client import DevnetBackend, owner_hub
from node.monitor.server import Monitor
from node.owner.launching.amend import amend
from node.system.home import Home
from node.system.keys import open_choice
from node.system.settings import Listening, RoleName, Target, WalletChoice
from protocol.base.errors import RefusedError
from protocol.clients.p2p import open_transport
from protocol.messages import Amendment
from protocol.swarm.requests import Kind, Request, open_reply
from tests.node.tools.clinic import open_clinic
from tests.protocol.clients.p2p.peers import free_port, hotkey, port_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

UNREGISTERED = WalletChoice(secret="0x" + "07" * 32)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def clinic(tmp_path_factory):
    async with open_clinic(tmp_path_factory.mktemp("clinic")) as clinic:
        yield clinic


def failures(findings):
    return {check: each.text for check, each in findings.items() if each.level is Level.FAIL}


async def test_a_sound_set_up_passes_every_check(clinic):
    findings = await clinic.examine()
    assert {each.level for each in findings.values()} == {Level.OK}
    assert "a validator reached us at 127.0.0.1" in findings["port"].text
    assert "Mbit/s up, to the run's repo; a round needs" in findings["link"].text


async def test_everything_else_is_checked_before_registering(clinic):
    block = await clinic.validator.clients.chain.finalized_block()
    findings = await clinic.examine(wallet=UNREGISTERED)
    assert list(failures(findings)) == ["registration"]
    assert "btcli subnets register --netuid 1" in findings["registration"].text
    assert findings["port"].level is findings["hub"].level is Level.OK
    assert await clinic.validator.clients.chain.finalized_block() == block


@pytest.mark.parametrize(
    ("changes", "check", "words"),
    [
        ({"wallet": WalletChoice(secret="no such words")}, "hotkey", "no usable private key"),
        ({"own_repo": "somebody/else"}, "hub", "--own-repo"),
        ({"role": RoleName.VALIDATOR}, "registration", "add stake"),
        ({"listening": Listening(external_port=4001)}, "port", "add --external-ip"),
    ],
)
async def test_one_mistake_fails_one_check(clinic, changes, check, words):
    found = failures(await clinic.examine(**changes))
    assert list(found) == [check]
    assert words in found[check]


async def test_what_needs_the_run_is_skipped_without_one(clinic):
    findings = await clinic.examine(target=Target("nobody/nothing", devnet=clinic.devnet.url))
    assert "check --repo" in failures(findings)["run"]
    assert findings["hotkey"].level is Level.OK
    assert findings["port"].level is findings["registration"].level is Level.SKIP


async def test_a_port_that_leads_nowhere_is_named(clinic):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        listening = Listening(None, free_port(), "127.0.0.1", closed.getsockname()[1])
        assert "could not connect" in failures(await clinic.examine(listening=listening))["port"]


async def test_a_port_that_leads_to_another_peer_is_named(clinic, tmp_path):
    async with open_transport(hotkey(1), tmp_path / "other") as other:
        listening = Listening(None, free_port(), "127.0.0.1", port_of(other))
        findings = await clinic.examine(listening=listening)
    assert "something else answers" in failures(findings)["port"]


async def test_a_wrong_address_is_named_with_the_right_one(clinic):
    findings = await clinic.examine(listening=Listening(None, free_port(), "127.0.0.9"))
    assert "give --external-ip 127.0.0.1" in failures(findings)["port"]


async def test_a_port_in_use_fails_unless_our_own_node_holds_it(clinic, tmp_path):
    settings = clinic.settings
    address = open_choice(settings.wallet).hotkey.ss58_address
    async with open_transport(hotkey(1), tmp_path / "node") as node:
        listening = Listening(port=port_of(node))
        assert "in use" in failures(await clinic.examine(listening=listening))["port"]
        async with Monitor(settings).serving() as monitor:
            with monitor.listed(Home.open(settings.home), address):
                port = (await clinic.examine(listening=listening))["port"]
    assert port.level is Level.OK
    assert "Only the running node" in port.text


async def test_without_a_port_the_clock_is_still_checked(clinic):
    findings = await clinic.examine(listening=Listening(inbound=False, closed_because="no mapping"))
    assert findings["clock"].level is Level.OK
    assert findings["port"].level is Level.WARN


async def test_a_coldkey_on_the_host_is_a_warning(clinic, tmp_path):
    (tmp_path / "rich").mkdir()
    (tmp_path / "rich" / "coldkey").touch()
    findings = await clinic.examine(wallet=replace(UNREGISTERED, path=tmp_path))
    assert findings["coldkey"].level is Level.WARN


async def test_checking_a_coordinator_leaves_the_global_repo_as_it_was(clinic):
    hub, repo = clinic.validator.clients.hub, clinic.validator.run.repo
    before = await hub.resolve(repo)
    wallet = WalletChoice(clinic.devnet.info.id, "validator", clinic.home.throwaways)
    findings = await clinic.examine(wallet=wallet, role=RoleName.VALIDATOR)
    assert not failures(findings)
    assert repo in findings["hub"].text
    assert await hub.resolve(repo) == before


async def test_an_upgrade_that_the_owner_has_announced_is_a_warning(clinic):
    info, owner, run = clinic.devnet.info, clinic.devnet.keys.owner(), clinic.validator.run
    await register(info.chain, owner.hotkey.ss58_address, validator=False)
    async with DevnetBackend(clinic.home, info).chain("devnet", 1, owner) as chain:
        amendment = Amendment(from_round=50, min_version="999.0.0")
        await amend(run, amendment, owner.hotkey, owner_hub(info), chain)
    version = (await clinic.examine())["version"]
    assert version.level is Level.WARN
    assert "from round 50" in version.text


async def test_a_stranger_may_ask_for_nothing_else(clinic, tmp_path):
    validator = clinic.validator.clients.transport.address
    async with open_transport(hotkey(1), tmp_path / "stranger") as stranger:
        for kind in (Kind.HELLO, Kind.PROBE, Kind.BLOB):
            reply = await stranger.call(validator, Request(kind).encode(b""), 1024)
            with pytest.raises(RefusedError):
                open_reply(reply)
