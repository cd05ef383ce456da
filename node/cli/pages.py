"""`node pages`."""

from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.system.settings import DEFAULT_HOME, Target


def command(
    source: Annotated[
        str, typer.Argument(help="A miner's Hub repo, as REPO or REPO@TAG, or its config.json.")
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the batches as safetensors.")
    ] = None,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    devnet: options.DevnetOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Rebuild the batches that a miner's published config claims. Needs no wallet."""
    from node.system.home import Home
    from node.system.signals import run_until_stopped
    from node.tools.pages import rebuild

    target = Target(repo, network, devnet=devnet)
    print(run_until_stopped(rebuild(Home.open(home), target, source, out)))
