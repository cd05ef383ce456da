"""The checks that `node run` makes as it starts. What rests on an estimate, or on one validator's
word, is logged and never stops the node."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from node.app.checks.findings import Finding, Level
from node.app.checks.machine import Machine, check_machine
from node.app.checks.reach import Endpoint, Subnet, ask_validators, check_clock, check_reach
from node.app.checks.standing import check_coldkeys
from node.app.listening import (
    check_listening,
    check_port_is_free,
    inside_port,
    listen,
    may_close_port,
)
from node.system.backend import Backend, check_repo
from node.system.home import Home
from node.system.keys import open_choice
from node.system.serving import check_dashboard_is_local
from node.system.settings import Listening, NodeSettings
from protocol.base.errors import UnavailableError
from protocol.base.interfaces import Address, Chain, Hotkey, Reach
from protocol.base.retry import retry
from protocol.base.tasks import cancel, in_background
from protocol.peer import Peer
from protocol.run import Run
from protocol.training.devices import choose_device
from protocol.training.model.causal_lm import size_of

log = logging.getLogger(__name__)

LEARN_SECONDS = 30.0


def check_early(settings: NodeSettings) -> None:
    """Makes the checks that need no network, so that a mistake shows before any download."""
    check_repo(settings.own_repo, "--own-repo")
    check_dashboard_is_local(settings.target, settings.http_host)
    choose_device(settings.local.device)
    if settings.wallet.is_given:
        open_choice(settings.wallet)
    check_listening(settings)
    check_port_is_free(settings.listening)
    if reason := settings.listening.closed_because:
        log.warning("we open no port, so we train but reduce no part: %s", reason)
    if not (settings.target.is_on_this_machine or settings.target.is_private):
        _log([check_coldkeys(settings.wallet)])


async def learn_address(
    settings: NodeSettings, backend: Backend, run: Run, chain: Chain, hotkey: Hotkey
) -> Listening:
    """Behind NAT or in a container, the address at which a validator finds our port is ours."""
    listening, may_close = settings.listening, may_close_port(settings)
    if listening.external_host or not listening.inbound:
        return listening

    async def find_validators() -> list[Address]:
        while True:
            found = (await Subnet.read(chain, run)).other_validators(run, hotkey.ss58_address)
            if found or not may_close:  # a host that has just started is about to say where it is
                return found
            await asyncio.sleep(0.5)

    try:
        with TemporaryDirectory() as scratch:
            async with asyncio.timeout(LEARN_SECONDS):
                validators, identity = await find_validators(), Path(scratch, "identity")
                async with listen(hotkey, identity, listening, backend) as transport:
                    endpoint = Endpoint.of(transport.address, None)
                    ask = partial(ask_validators, transport, validators, endpoint.port)
                    sighting = await retry("have our port checked", ask, 2.0, 4 if may_close else 1)
    except (UnavailableError, TimeoutError) as error:
        if not may_close:
            return listening
        text = "we open no port, since the host did not check it (%s); is its peers' port open?"
        log.warning(text, str(error) or "it took too long")
        return replace(listening, inbound=False)
    if sighting.reach is Reach.SAME_PEER and str(sighting.address) not in endpoint.hosts:
        return replace(listening, port=endpoint.port, external_host=str(sighting.address))
    if sighting.reach is not Reach.SAME_PEER and may_close:
        log.info("port %d cannot be reached from outside, so we do without one", endpoint.port)
        return replace(listening, inbound=False)
    return listening


def check_fit(home: Home, peer: Peer, settings: NodeSettings) -> None:
    spec = peer.run.spec
    machine = Machine.survey(settings.local.device, home.root, peer.settings.folder)
    _log(check_machine(machine, spec, size_of(peer.config), settings))


@asynccontextmanager
async def checking_reach(peer: Peer, settings: NodeSettings) -> AsyncIterator[None]:
    """Checks our port in the background, since a closed one takes seconds to time out."""
    checking = in_background("the check of our port", _check_reach(peer, settings))
    try:
        yield
    finally:
        await cancel(checking)


async def _check_reach(peer: Peer, settings: NodeSettings) -> None:
    transport = peer.clients.transport
    if all(each.startswith("/ip4/127.") for each in transport.address.multiaddrs):
        return
    endpoint = Endpoint.of(transport.address, inside_port(settings.listening))
    others = (peer.directory.address(each) for each in peer.view.validators if each != peer.me)
    try:
        sighting = await ask_validators(transport, [each for each in others if each], endpoint.port)
    except UnavailableError as error:
        log.info("our port was not checked from outside: %s", error)
        return
    clock, reach = check_clock(sighting), await check_reach(endpoint, sighting)
    if reach.level is Level.OK:
        log.info("%s", reach.text)
    _log([clock, reach])


def _log(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.level in (Level.WARN, Level.FAIL):
            log.warning("%s: %s", finding.check, finding.text)
