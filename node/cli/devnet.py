"""The commands that run a swarm on this machine: `demo` and `devnet`."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from node.cli import options
from node.devnet.demo.peers import KINDS, choose_peers
from node.system.home import Home
from node.system.logs import set_up_logging
from node.system.settings import DEFAULT_HOME
from node.system.signals import Stopped, run_until_stopped

log = logging.getLogger(__name__)


def demo_command(
    miners: Annotated[int, typer.Option(min=1, help="Honest miners.")] = 3,
    validators: Annotated[
        int, typer.Option(min=1, max=7, help="Validators, with any liars. Three or more vote.")
    ] = 1,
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
    players = choose_peers(miners, add, validators)

    from rich.console import Console

    from node.owner.recipes.demo import demo_spec
    from node.owner.spec_file import load_spec

    spec = load_spec(run) if run else demo_spec(rounds)
    if data is not None:
        located = spec.data.model_copy(update={"path": str(data.expanduser().absolute())})
        spec = spec.model_copy(update={"data": located})
    console = Console(highlight=False)
    set_up_logging("warning")
    with console.status("Loading"):
        from node.devnet.demo.runner import run_demo
    run_until_stopped(run_demo(Home.open(home), spec, players, rounds, block_seconds, console))


def devnet_command(
    run: options.RunFileOption = None,
    bind: Annotated[
        str, typer.Option(metavar="ADDRESS", help="HOST or HOST:PORT to listen on.")
    ] = "127.0.0.1",
    block_seconds: options.BlockSecondsOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Run a local chain and Hub for nodes to join. It goes on where it last stopped."""
    set_up_logging()
    address = options.parse_address(bind)
    with suppress(Stopped):
        run_until_stopped(_host(home, run, address, block_seconds))


async def _host(
    folder: Path, run: Path | None, address: tuple[str, int], block_seconds: float | None
) -> None:
    from node.devnet.access import check_run_is_current
    from node.devnet.client import DevnetBackend
    from node.devnet.server import hosting
    from node.owner.spec_file import load_spec

    home, spec = Home.open(folder), load_spec(run) if run else None
    async with hosting(home, address, block_seconds) as devnet:
        if spec or not devnet.info.global_repo:
            from node.devnet.owner import ensure_run

            await ensure_run(home, devnet, spec)
        check_run_is_current(home)
        devnet.start_clock()
        devnet.advertise()
        log.info("the devnet is at %s, with the run %s", devnet.url, devnet.info.global_repo)
        if not DevnetBackend(home, devnet.info).is_loopback:
            log.warning("anyone who reaches that address can register, and write to its Hub")
            log.info("other hosts join with: node run --role miner --devnet %s", devnet.url)
        await asyncio.Event().wait()
