"""`node run`, from Python."""

import threading
from concurrent.futures import wait
from pathlib import Path
from typing import TypedDict, Unpack

from node.api.background import Background, StrPath, locate
from node.app.runtime import run_node
from node.backends import backend_for
from node.system.settings import Listening, NodeSettings, RoleName, Target, WalletChoice
from protocol.training.config import LocalConfig

_POLL_SECONDS = 0.1


class NodeOptions(TypedDict, total=False):
    """Each is the flag of `node run` with that name."""

    join: str
    repo: str
    network: str
    devnet: str
    home: StrPath
    wallet: str
    wallet_hotkey: str
    hotkey_file: StrPath
    device: str
    port: int
    external_ip: str
    inbound: bool


def run_miner(*, stop: threading.Event | None = None, **options: Unpack[NodeOptions]) -> None:
    """Mine until `stop` is set, or Ctrl-C is pressed. It saves its state before it returns."""
    _run(RoleName.MINER, stop or threading.Event(), options)


def run_validator(*, stop: threading.Event | None = None, **options: Unpack[NodeOptions]) -> None:
    """Validate until `stop` is set, or Ctrl-C is pressed."""
    _run(RoleName.VALIDATOR, stop or threading.Event(), options)


def _run(role: RoleName, stop: threading.Event, options: NodeOptions) -> None:
    node = Background(run_node(_settings(role, options), backend_for(role)))
    try:
        while not (stop.is_set() or node.outcome.done()):
            wait([node.outcome], _POLL_SECONDS)
    finally:
        node.stop()
        node.outcome.result()


def _settings(role: RoleName, options: NodeOptions) -> NodeSettings:
    if unknown := options.keys() - NodeOptions.__annotations__.keys():
        raise TypeError(f"{min(unknown)!r} is not among {', '.join(NodeOptions.__annotations__)}")
    file = options.get("hotkey_file")
    named = Target(
        options.get("repo"),
        options.get("network"),
        devnet=options.get("devnet"),
        join=options.get("join"),
    )
    return NodeSettings(
        role,
        *locate(options.get("home"), named),
        wallet=WalletChoice(
            options.get("wallet"), options.get("wallet_hotkey"), file=Path(file) if file else None
        ),
        listening=Listening(
            port=options.get("port"),
            external_host=options.get("external_ip"),
            inbound=options.get("inbound", True),
        ),
        local=LocalConfig(options.get("device", "auto")),
    )
