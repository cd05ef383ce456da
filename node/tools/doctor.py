"""`node doctor`: every check in turn. It registers nothing, and writes nothing to the chain."""

import asyncio
import tempfile
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from node.app.checks.devices import check_compiler, check_devices
from node.app.checks.findings import Finding, Level, fail, ok, skip, warn
from node.app.checks.link import check_link, measure_link
from node.app.checks.machine import Machine, check_machine, size_of_model
from node.app.checks.reach import Endpoint, Subnet, ask_validators, check_clock, check_reach
from node.app.checks.standing import (
    check_coldkeys,
    check_hub,
    check_registration,
    check_signer,
    check_version,
    default_repo,
)
from node.app.listening import (
    check_listening,
    check_port_is_free,
    inside_port,
    listen,
    may_close_port,
)
from node.monitor.running import ask_status, listings
from node.owner.recipes.needs import BLOCK_SECONDS, Needs
from node.system.backend import Backend, OpenBackend, check_repo, find_run
from node.system.home import Home
from node.system.keys import open_choice
from node.system.serving import is_free
from node.system.settings import DEFAULT_PORT, Listening, NodeSettings, RoleName
from protocol.base.errors import InvalidError, NotFoundError, OperatorError, UnavailableError
from protocol.base.interfaces import Address, Transport
from protocol.clients.wallet import Wallet, create_throwaway
from protocol.commitments import Pin, find_head
from protocol.run import Run
from protocol.state.archive import Archive
from protocol.state.progress import note_progress
from protocol.training.devices import choose_device
from protocol.training.memory import ModelSize

CHECKS = (
    *("hotkey", "coldkey", "device", "compiler", "gpu", "memory", "disk", "files", "chain"),
    *("run", "version", "registration", "hub", "link", "clock", "port"),
)


class Examination:
    """Reports each of `CHECKS` once, as soon as it is known."""

    def __init__(
        self, settings: NodeSettings, open_backend: OpenBackend, report: Callable[[Finding], None]
    ) -> None:
        self._open_backend = open_backend
        self._settings = settings
        self._report = report
        self._findings: dict[str, Finding] = {}
        self._wallet: Wallet | None = None

    async def run(self) -> list[Finding]:
        self._check_host()
        async with AsyncExitStack() as stack:
            await self._check_outside(stack)
        for check in CHECKS:
            self._note(skip(check, "it depends on a check that did not pass"))
        return list(self._findings.values())

    def _note(self, *findings: Finding) -> None:
        for finding in findings:
            if finding.check not in self._findings:
                self._findings[finding.check] = finding
                self._report(finding)

    @property
    def _hotkey(self) -> str | None:
        return self._wallet.hotkey.ss58_address if self._wallet else None

    def _check_host(self) -> None:
        settings = self._settings
        if settings.target.is_private:
            pass  # the key comes with the membership
        elif settings.target.is_devnet and not settings.wallet.is_given:
            self._note(ok("hotkey", "on a devnet, `node run` makes a throwaway"))
            self._note(ok("registration", "on a devnet, `node run` registers its throwaway"))
            self._note(ok("hub", "a devnet gives every hotkey an account"))
        else:
            try:
                self._wallet = open_choice(settings.wallet)
                self._note(ok("hotkey", str(self._hotkey)))
            except OperatorError as error:
                self._note(fail("hotkey", error))
        unused = ok("coldkey", "a private run uses none")
        self._note(unused if settings.target.is_private else check_coldkeys(settings.wallet))
        self._note(check_devices())
        try:
            device = choose_device(settings.local.device)
        except OperatorError as error:
            self._note(fail("gpu", error))
        else:
            self._note(check_compiler(device, settings))

    async def _check_outside(self, stack: AsyncExitStack) -> None:
        """Each step needs the one before it."""
        settings, step = self._settings, "disk"
        try:
            home = Home.open(settings.home)
            scratch = Path(stack.enter_context(_scratch(home)))
            step = "run"
            backend = await stack.enter_async_context(self._open_backend(home, settings.target))
            if settings.target.is_private:
                step = "registration"
                self._wallet = await backend.wallet(settings.wallet, settings.role)
                self._note(ok("hotkey", f"{self._hotkey}, which the invitation has admitted"))
                step = "run"
            run = await find_run(home, backend.hub(self._wallet), await backend.repo())
            size = size_of_model(run.spec)
            self._check_machine(home, run, size)
            step = "hub"
            await self._check_hub(backend, run)
            await self._check_link(backend, run, Needs.of(run.spec, size), scratch)
            step = "chain"
            subnet = await self._read_subnet(backend, run)
            step = "port"
            validators = subnet.other_validators(run, self._hotkey)
            await self._check_port(home, scratch, backend, validators)
        except (OperatorError, InvalidError) as error:
            self._note(fail(step, error))
        except UnavailableError as error:
            other = (
                "ask the host" if settings.target.is_private else "name an endpoint with --network"
            )
            cure = f"check the connection, or {other}"
            self._note(fail(step, f"{error}; {cure}"))

    def _check_machine(self, home: Home, run: Run, size: ModelSize) -> None:
        device = "cpu" if "gpu" in self._findings else self._settings.local.device
        state = home.state(self._hotkey, run.id) if self._hotkey else None
        machine = Machine.survey(device, home.root, state)
        self._note(*check_machine(machine, run.spec, size, self._settings))

    async def _check_hub(self, backend: Backend, run: Run) -> None:
        own_repo = self._settings.own_repo
        check_repo(own_repo, "--own-repo")
        if self._hotkey:
            self._note(await check_hub(backend.hub(self._wallet), run, self._hotkey, own_repo))

    async def _check_link(self, backend: Backend, run: Run, needs: Needs, scratch: Path) -> None:
        hub, is_miner = backend.hub(self._wallet), self._settings.role is RoleName.MINER
        need = needs.link_bits_per_second if is_miner else needs.coordinator_link_bits_per_second
        try:
            if self._settings.target.is_private:  # its host has chosen how long a block is
                async with backend.chain(run.network, run.netuid, None) as chain:
                    need = int(need * BLOCK_SECONDS / (await chain.rules()).block_seconds)
            repo = None
            if self._hotkey and self._findings["hub"].level is Level.OK:
                repo = self._settings.own_repo or default_repo(
                    await hub.whoami(), run, self._hotkey
                )
            link = await measure_link(hub, run, repo, scratch, need)
        except UnavailableError as error:
            self._note(warn("link", f"not measured: {error}; ask again later"))
        else:
            self._note(check_link(link, need))

    async def _read_subnet(self, backend: Backend, run: Run) -> Subnet:
        async with backend.chain(run.network, run.netuid, None) as chain:
            rules, subnet = await chain.rules(), await Subnet.read(chain, run)
        block, neurons, written = subnet.block, subnet.neurons, subnet.written
        number = run.round_at(block)
        source = "the host" if run.spec.is_private else f"subnet {run.netuid} on {run.network}"
        self._note(ok("chain", f"{source} is at block {block:,}"))
        pin = Pin.parse(written[rules.owner].data, run.id) if rules.owner in written else None
        try:
            if pin and pin.count:
                run.amendments = await Archive(run, backend.hub(self._wallet)).amendments(pin)
        except (UnavailableError, InvalidError) as error:
            self._note(fail("version", f"the run's amendments cannot be read ({error}); try again"))
        with suppress(UnavailableError, InvalidError):  # the Hub has a check of its own
            archive = Archive(run, backend.hub(self._wallet))
            await note_progress(archive, find_head(run, written), block)
        self._note(check_signer(run, rules.owner, written, number), check_version(run, number))
        if self._hotkey:
            self._note(check_registration(run, neurons, self._hotkey, self._settings.role, number))
        return subnet

    async def _check_port(
        self, home: Home, scratch: Path, backend: Backend, validators: list[Address]
    ) -> None:
        listening = self._settings.listening
        check_listening(self._settings)
        held = await asyncio.to_thread(_held_by_node, home, self._hotkey, listening)
        if held:
            listening = replace(listening, port=0, external_port=held)
        else:
            check_port_is_free(listening)
        # Under the node's own identity, a validator might send us what it means for the node.
        stranger = create_throwaway(scratch, "doctor", "stranger").hotkey
        async with listen(stranger, scratch / "identity", listening, backend) as transport:
            await self._dial_back(transport, validators, held)

    async def _dial_back(
        self, transport: Transport, validators: list[Address], held: int | None
    ) -> None:
        listening, endpoint = self._settings.listening, None
        if listening.inbound:
            endpoint = Endpoint.of(transport.address, inside_port(listening))
            if held:
                endpoint = Endpoint(endpoint.hosts, held, listening.port or DEFAULT_PORT)
        try:
            sighting = await ask_validators(transport, validators, endpoint.port if endpoint else 0)
        except NotFoundError as error:
            self._note(warn("port", f"not checked, since {error}; ask again later"))
            return
        except UnavailableError as error:
            cure = "allow outgoing TCP connections, or ask again in a minute"
            self._note(fail("port", f"no validator would check it ({error}); {cure}"))
            return
        self._note(check_clock(sighting))
        if endpoint:
            if not listening.external_host:  # the node will take a validator's word for it
                endpoint = replace(endpoint, hosts=(str(sighting.address),))
            finding = await check_reach(endpoint, sighting, is_held=bool(held))
            if finding.level is Level.FAIL and may_close_port(self._settings):
                finding = ok("port", "the host cannot reach ours, so `node run` will open none")
            self._note(finding)
        elif listening.closed_because:
            self._note(
                warn("port", f"you would earn, but reduce no part: {listening.closed_because}")
            )
        else:
            self._note(ok("port", "none is opened, as you asked; a validator answers us"))


def _held_by_node(home: Home, hotkey: str | None, listening: Listening) -> int | None:
    """The outside port, if the node that we examine is running, and so has the port."""
    ours = (each for each in listings(home.running) if hotkey in (None, each.hotkey))
    port = listening.port or DEFAULT_PORT
    if listening.inbound and any(map(ask_status, ours)) and not is_free("0.0.0.0", port):
        return listening.external_port or port
    return None


def _scratch(home: Home) -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(dir=home.root)
    except OSError as error:
        raise OperatorError(
            f"cannot write to {home.root} ({error.strerror}); give it to this user, free some "
            "space, or change --home"
        ) from None
