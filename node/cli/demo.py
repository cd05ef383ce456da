"""`node demo`."""

from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.devnet.demo.peers import KINDS, choose_peers
from node.system.settings import DEFAULT_HOME


def command(
    miners: Annotated[int, typer.Option(min=1, help="Honest miners.")] = 3,
    rounds: Annotated[int, typer.Option(min=1, max=100_000, help="Rounds to play.")] = 8,
    add: Annotated[
        str, typer.Option(metavar="KIND,…", help=f"Misbehaving peers: {', '.join(KINDS)}.")
    ] = "",
    run: options.RunFileOption = None,
    data: Annotated[
        Path | None, typer.Option(help="Text to train on, instead of Python's standard library.")
    ] = None,
    block_seconds: options.BlockSecondsOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Train a small model with a real swarm on this machine. Needs no account, GPU or download."""
    players = choose_peers(miners, add)

    from rich.console import Console

    from node.owner.recipes.demo import demo_spec
    from node.system.home import Home
    from node.system.logs import set_up_logging
    from node.system.signals import run_until_stopped
    from protocol.spec.documents import load_spec

    spec = load_spec(run) if run else demo_spec(rounds)
    if data is not None:
        located = spec.data.model_copy(update={"path": str(data.expanduser().absolute())})
        spec = spec.model_copy(update={"data": located})
    console = Console(highlight=False)
    set_up_logging("warning")
    with console.status("Loading"):
        from node.devnet.demo.runner import run_demo
    run_until_stopped(run_demo(Home.open(home), spec, players, rounds, block_seconds, console))
