"""`node amend`."""

from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.system.settings import DEFAULT_HOME, DEFAULT_WALLET_PATH, Target, WalletChoice
from protocol.base.errors import OperatorError


def command(
    from_round: Annotated[
        int | None, typer.Option(min=1, help="The first round to change; by default the earliest.")
    ] = None,
    coordinators: Annotated[
        str | None, typer.Option(metavar="HOTKEY,…", help="The coordinators, in order.")
    ] = None,
    schedule: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A run spec whose `schedule` to take.")
    ] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="The run's last round.")] = None,
    min_version: Annotated[
        str | None, typer.Option(metavar="X.Y.Z", help="Older nodes stop, and say why.")
    ] = None,
    successor: Annotated[
        str | None, typer.Option(metavar="REPO", help="The run that nodes join after this one.")
    ] = None,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """As a run's owner, change it from a future round."""
    from node.system.home import Home
    from node.system.signals import run_until_stopped
    from protocol.spec.documents import load_spec

    changes = {
        "coordinators": [each.strip() for each in coordinators.split(",")]
        if coordinators
        else None,
        "schedule": load_spec(schedule).schedule if schedule else None,
        "rounds": rounds,
        "min_version": min_version,
        "successor": successor,
    }
    if all(value is None for value in changes.values()):
        raise OperatorError("nothing to amend; `node amend --help` lists what can change")

    from node.owner.launching.commands import amend_run

    target, choice = Target(repo, network), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(amend_run(Home.open(home), changes, from_round, target, choice)))
