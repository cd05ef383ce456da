"""The commands of a run's owner: `inspect`, `launch`, `amend` and `upgrade`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.cli.display import show_rows, show_wrapped
from node.system.home import Home
from node.system.logs import set_up_logging
from node.system.settings import DEFAULT_HOME, DEFAULT_WALLET_PATH, Target, WalletChoice
from node.system.signals import run_until_stopped
from protocol.base.errors import OperatorError


def inspect_command(
    source: Annotated[
        str, typer.Argument(help="A run spec, a training log, or whatever `node init` takes.")
    ],
    as_json: options.JsonOption = False,
) -> None:
    """Count a model's parameters, estimate what a run needs, or sum up a training log."""
    from node.owner.recipes.inspection import inspect

    found = inspect(source)
    if as_json:
        typer.echo(json.dumps(found.facts))
        return
    show_rows(found.rows)
    for note in found.notes:
        show_wrapped(note, "Note: ")
    if found.chart:
        typer.echo("\n".join(["", *found.chart]))


def launch_command(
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
    from node.owner.spec_file import load_spec

    spec = load_spec(file)
    set_up_logging()

    from node.backends import launch

    target, choice = Target(repo, network, netuid), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(launch(Home.open(home), spec, target, choice)))


def amend_command(
    from_round: Annotated[
        int | None, typer.Option(min=1, help="The first round to change; by default the earliest.")
    ] = None,
    coordinators: Annotated[
        str | None, typer.Option(metavar="HOTKEY,…", help="The coordinators, in order.")
    ] = None,
    schedule: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="An edited run spec: takes its schedule, rate, seats and rounds."
        ),
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(help="The inner peak rate.")] = None,
    seats: Annotated[int | None, typer.Option(min=1, help="The most miners in a round.")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Prepared shards to train on instead.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="How many rounds the run seals in all.")
    ] = None,
    extend: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Train N more rounds, even if the run has ended."),
    ] = None,
    min_version: Annotated[
        str | None, typer.Option(metavar="X.Y.Z", help="Older nodes stop, and say why.")
    ] = None,
    successor: Annotated[
        str | None, typer.Option(metavar="REPO", help="The run that nodes join after this one.")
    ] = None,
    roll_back_to: Annotated[
        int | None,
        typer.Option(min=0, metavar="ROUND", help="Go on from that round's checkpoint."),
    ] = None,
    withdraw: Annotated[
        int | None,
        typer.Option(min=1, metavar="ROUND", help="Take back what was amended from that round."),
    ] = None,
    take_over_from: Annotated[
        str | None,
        typer.Option(metavar="HOTKEY", help="The subnet's last owner, whose run becomes yours."),
    ] = None,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """As a run's owner, change it from a future round."""
    from node.owner.spec_file import load_spec

    changes = {
        "coordinators": [each.strip() for each in coordinators.split(",")]
        if coordinators
        else None,
        "schedule": load_spec(schedule) if schedule else None,
        "learning_rate": learning_rate,
        "seats": seats,
        "data": data,
        "rounds": rounds,
        "extend": extend,
        "withdraw": withdraw,
        "min_version": min_version,
        "successor": successor,
        "rollback": roll_back_to,
        "take_over_from": take_over_from and take_over_from.strip(),
    }
    given = {name for name, value in changes.items() if value is not None}
    if not given:
        raise OperatorError("nothing to amend; `node amend --help` lists what can change")
    if rounds and extend:
        raise OperatorError("--rounds and --extend both set the run's end; give one")
    if withdraw and (from_round or len(given) > 1):
        raise OperatorError("--withdraw takes no other change; run it first, on its own")

    from node.backends import amend

    target, choice = Target(repo, network), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(amend(Home.open(home), changes, from_round, target, choice)))


def upgrade_command(
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    wallet: options.WalletOption = None,
    wallet_hotkey: options.HotkeyOption = None,
    wallet_path: options.WalletPathOption = DEFAULT_WALLET_PATH,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """As a run's owner, move a run that an earlier release began to this one."""
    set_up_logging()

    from node.cli.upgrading import upgrade

    target, choice = Target(repo, network), WalletChoice(wallet, wallet_hotkey, wallet_path)
    print(run_until_stopped(upgrade(Home.open(home), target, choice)))
