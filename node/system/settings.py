"""What an operator chooses. Light enough for `--help`."""

import json
import os
from dataclasses import dataclass, field
from enum import StrEnum
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from node.system.home import Home
from protocol.base.errors import OperatorError
from protocol.training.config import LocalConfig

DEFAULT_HOME = Path("~/.swarm-node")
DEFAULT_WALLET_PATH = Path("~/.bittensor/wallets")
DEFAULT_PORT = 7575


class RoleName(StrEnum):
    MINER = "miner"
    VALIDATOR = "validator"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Target:
    """The run to join. With nothing named, the home's own: see `in_home`."""

    repo: str | None = None
    network: str | None = None
    netuid: int | None = None
    devnet: str | None = None
    join: str | None = field(default=None, repr=False)
    """An invitation to a private run."""
    membership: str | None = None
    """A private run that the home has joined before, or hosts."""

    def in_home(self, home: Path) -> "Target":
        """A home's own run is the private run that it last hosted or joined, unless it has started
        a devnet since."""
        others = (self.repo, self.network, self.netuid, self.devnet)
        if self.join and any(value is not None for value in others):
            raise OperatorError(
                "an invitation names its own run; drop --repo, --network, --netuid and --devnet, "
                "or else --join, with their variables"
            )
        path = Home(home.expanduser()).private_file
        if self != Target() or not os.path.exists(path):  # noqa: PTH110  (it never raises)
            return self
        try:
            return Target(membership=str(json.loads(path.read_bytes())["membership"]))
        except (ValueError, LookupError, TypeError):
            raise OperatorError(f"{path} is damaged; remove it, and give --join again") from None

    @property
    def is_private(self) -> bool:
        return bool(self.join or self.membership)

    @property
    def is_devnet(self) -> bool:
        named = (self.repo, self.network, self.netuid, self.join, self.membership)
        return self.devnet is not None or all(value is None for value in named)

    @property
    def is_on_this_machine(self) -> bool:
        try:
            return self.is_devnet and is_loopback(urlsplit(self.devnet or "//localhost").hostname)
        except ValueError:
            return False


@dataclass(frozen=True)
class WalletChoice:
    name: str | None = None
    hotkey: str | None = None
    path: Path = DEFAULT_WALLET_PATH
    file: Path | None = None
    secret: str | None = field(default=None, repr=False)
    """The hotkey itself. `file` comes before it, and both before a wallet's name."""

    @property
    def is_given(self) -> bool:
        """If none is given, a devnet makes a throwaway and a real run uses btcli's default."""
        return bool(self.file or self.secret or self.name)


@dataclass(frozen=True)
class Listening:
    host: str | None = None
    port: int | None = None
    external_host: str | None = None
    external_port: int | None = None
    inbound: bool = True
    bandwidth: float = 100.0
    closed_because: str | None = None
    """Why there is no inbound port, if the operator did not ask for that; with the cure."""


@dataclass(frozen=True)
class NodeSettings:
    role: RoleName
    home: Path = DEFAULT_HOME
    target: Target = field(default_factory=Target)
    wallet: WalletChoice = field(default_factory=WalletChoice)
    listening: Listening = field(default_factory=Listening)
    local: LocalConfig = field(default_factory=LocalConfig)
    threads: int | None = None
    own_repo: str | None = None
    publish_weights: bool = False
    data_cache_gb: float = 8.0
    http_host: str = "127.0.0.1"
    http_port: int = 0
    wandb: str | None = None
    gpus: int = 1
