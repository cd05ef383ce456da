"""Whether other peers can reach this node, as a validator sees it."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from node.app.checks.findings import Finding, fail, ok, warn
from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.interfaces import Address, Chain, Neuron, Reach, Transport, Written
from protocol.commitments import Commitment
from protocol.run import Run
from validator.judging.dial_back import Sighting, ask_to_dial_back

VALIDATORS_TO_ASK = 3
CLOCK_WARN_SECONDS = 10.0
CLOCK_FAIL_SECONDS = 120.0


@dataclass(frozen=True)
class Subnet:
    """One reading of the chain, to find validators to ask. It needs no hotkey."""

    block: int
    neurons: Mapping[str, Neuron]
    written: Mapping[str, Written]

    @classmethod
    async def read(cls, chain: Chain, run: Run) -> Self:
        block = await chain.finalized_block()
        neurons = {neuron.hotkey: neuron for neuron in await chain.neurons(block)}
        return cls(block, neurons, await chain.commitments(block, [run.owner, *neurons]))

    def other_validators(self, run: Run, me: str | None) -> list[Address]:
        number = run.round_at(self.block)
        commitments = (
            Commitment.parse(self.written[hotkey].data, run)
            for hotkey, neuron in self.neurons.items()
            if hotkey in self.written and hotkey != me and run.is_validator(neuron, number)
        )
        return [Address(each.peer_id, each.multiaddrs) for each in commitments if each]


@dataclass(frozen=True)
class Endpoint:
    """Where the node tells others that it is."""

    hosts: tuple[str, ...]
    port: int
    inside_port: int

    @classmethod
    def of(cls, address: Address, inside_port: int | None) -> "Endpoint":
        parts = [multiaddr.split("/") for multiaddr in address.multiaddrs]
        port = int(parts[0][4])
        return cls(tuple(each[2] for each in parts), port, inside_port or port)


async def ask_validators(
    transport: Transport, validators: Sequence[Address], port: int
) -> Sighting:
    """The first answer from a few of them, or else the last failure."""
    failure: UnavailableError = NotFoundError("no other validator has published an address")
    reachable = [each for each in validators if each.multiaddrs]
    for validator in random.sample(reachable, min(len(reachable), VALIDATORS_TO_ASK)):
        try:
            return await ask_to_dial_back(transport, validator, port)
        except (UnavailableError, InvalidError) as error:
            failure = UnavailableError(f"the validator at {validator.multiaddrs[0]}: {error}")
    raise failure


async def check_reach(endpoint: Endpoint, sighting: Sighting, *, is_held: bool = False) -> Finding:
    """`is_held`: the port is the running node's, and we asked under another identity."""
    seen = str(sighting.address)
    where = f"{seen} port {endpoint.port}"
    if seen not in await _addresses_of(endpoint.hosts):
        if sighting.reach is Reach.SAME_PEER:
            cure = f"you do answer there, so give --external-ip {seen}"
        else:
            cure = (
                f"give --external-ip {seen}, and forward a port to port {endpoint.inside_port}. If "
                "this host does send from another address than it listens on, ignore this"
            )
        return fail(
            "port", f"you announce {endpoint.hosts[0]}, but a validator sees you as {seen}; {cure}"
        )
    if sighting.reach is Reach.SAME_PEER:
        return ok("port", f"a validator reached us at {where}")
    if sighting.reach is Reach.OTHER and is_held:
        return ok(
            "port",
            f"{where} is open. Only the running node can prove that it is what answers there, "
            "and it logs that when it starts",
        )
    if sighting.reach is Reach.OTHER:
        return fail(
            "port",
            f"something else answers at {where}; correct --external-port, or forward that port to "
            f"this machine's port {endpoint.inside_port}",
        )
    return fail(
        "port",
        f"a validator could not connect to {where}; open it in the firewall and forward it to port "
        f"{endpoint.inside_port} (Docker: -p {endpoint.port}:{endpoint.inside_port}), correct "
        "--external-port, or use --no-inbound",
    )


def check_clock(sighting: Sighting) -> Finding:
    """Call it as the sighting arrives. Rounds follow blocks, but DHT entries follow clocks."""
    ahead = time.time() - sighting.time
    if abs(ahead) < CLOCK_WARN_SECONDS:
        return ok("clock", f"within {CLOCK_WARN_SECONDS:.0f} s of a validator's")
    report = warn if abs(ahead) < CLOCK_FAIL_SECONDS else fail
    return report(
        "clock",
        f"it is {abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} a validator's; run "
        "`timedatectl set-ntp true` on the host, or rent another",
    )


async def _addresses_of(hosts: Sequence[str]) -> set[str]:
    found = set(hosts)
    for host in hosts:
        with suppress(OSError, UnicodeError):
            answers = await asyncio.get_running_loop().getaddrinfo(host, None)
            found |= {str(answer[4][0]) for answer in answers}
    return found
