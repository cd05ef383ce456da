"""`node download`."""

from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.system.settings import DEFAULT_HOME, Target


def command(
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="A new folder for the checkpoint.")],
    revision: Annotated[str, typer.Option(help="A tag, such as `final`.")] = "main",
    repo: options.RepoOption = None,
    devnet: options.DevnetOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Save a run's published checkpoint as a folder that transformers loads."""
    from node.system.home import Home
    from node.system.signals import run_until_stopped
    from node.tools.download import download

    run_until_stopped(download(Home.open(home), Target(repo, devnet=devnet), revision, out))
    print(f"Saved the checkpoint in {out}.")
