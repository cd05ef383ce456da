"""What Vast.ai and RunPod tell a machine of itself. Only the environment is read."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from node.system.settings import DEFAULT_PORT, Listening
from protocol.base.errors import OperatorError

SAME_PORT = 70000
"""Asked for this port, both providers map a real one that is the same inside and out."""


@dataclass(frozen=True)
class Provider:
    name: str
    marker: str
    """A variable that is set even where there is no public address."""
    address_variable: str
    port_prefix: str
    port_to_ask_for: int
    lasting_folder: Path | None = None
    """The only folder that survives when the machine is stopped, if the provider has one."""


PROVIDERS = (
    Provider("Vast.ai", "VAST_CONTAINERLABEL", "PUBLIC_IPADDR", "VAST_TCP_PORT_", DEFAULT_PORT),
    Provider(
        "RunPod",
        "RUNPOD_POD_ID",
        "RUNPOD_PUBLIC_IP",
        "RUNPOD_TCP_PORT_",
        SAME_PORT,
        Path("/workspace"),
    ),
)


@dataclass(frozen=True)
class Rental:
    """This machine, at a provider."""

    provider: Provider
    address: str | None
    ports: Mapping[int, int]
    """The outside port for each inside one."""

    @property
    def home(self) -> Path | None:
        folder = self.provider.lasting_folder
        return folder / "swarm-node" if folder and folder.is_dir() else None

    def complete(self, listening: Listening) -> Listening:
        """Fill in what the operator has left open. With no way in, the node opens no port."""
        if not listening.inbound:
            return listening
        inside, outside = self._route(listening.port)
        address = listening.external_host or self.address
        outside = listening.external_port or outside
        if address and outside:
            return replace(listening, port=inside, external_host=address, external_port=outside)
        if listening.external_host or listening.external_port:
            return listening
        return replace(listening, inbound=False, closed_because=self._obstacle(listening.port))

    def _route(self, port: int | None) -> tuple[int | None, int | None]:
        inside, same = port or DEFAULT_PORT, self.ports.get(SAME_PORT)
        if inside in self.ports:
            return inside, self.ports[inside]
        if same and port in (None, same):
            return same, same
        return port, None

    def _obstacle(self, port: int | None) -> str:
        provider = self.provider
        if not self.address:
            return (
                f"{provider.name} gives this machine no public address "
                f"({provider.address_variable} is not set); rent another, or give --external-ip"
            )
        cure = f"rent it with TCP port {provider.port_to_ask_for} open"
        return (
            f"{provider.name} maps no outside port to port {port or DEFAULT_PORT}; "
            f"{cure}{', and drop --port' if port else ''}"
        )


def find_rental(environment: Mapping[str, str]) -> Rental | None:
    choice = environment.get("SWARM_PROVIDER") or "auto"
    if choice not in ("auto", "none"):
        raise OperatorError(f"SWARM_PROVIDER is {choice[:40]!r}; set it to auto or none")
    for provider in PROVIDERS if choice == "auto" else ():
        address = environment.get(provider.address_variable, "").strip()
        ports = _ports(provider, environment)
        if address or ports or environment.get(provider.marker):
            return Rental(provider, address or None, ports)
    return None


def _ports(provider: Provider, environment: Mapping[str, str]) -> dict[int, int]:
    """The provider's port mappings. A malformed one is skipped: we may never use that port."""
    ports = {}
    for name, value in environment.items():
        inside = re.fullmatch(provider.port_prefix + r"(\d{1,5})", name)
        outside = re.fullmatch(r"\s*(\d{1,5})\s*", value)
        if inside and outside and 0 < int(outside[1]) <= 65535:
            ports[int(inside[1])] = int(outside[1])
    return ports
