"""`node launch`."""

from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.system.settings import DEFAULT_HOME, DEFAULT_WALLET_PATH, Target, WalletChoice


def command(
    file: Annotated[Path, typer.Argument(help="The run spec.")],
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Check a run spec, sign it and publish it with round 0. With no chain named, on the devnet."""
    from node.system.home import Home
    from node.system.logs import set_up_logging
    from node.system.signals import run_until_stopped
    from protocol.spec.documents import load_spec

    spec = load_spec(file)
    set_up_logging()

    from node.owner.launching.commands import launch_spec

    target, choice = Target(repo, network, netuid), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(launch_spec(Home.open(home), spec, target, choice)))
