"""`node bench`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.display import show_rows
from node.cli.node_options import takes_settings
from node.cli.ranks import start_ranks
from node.system.settings import NodeSettings, RoleName, Target

if TYPE_CHECKING:
    from node.tools.bench import Speed
    from protocol.spec import RunSpec


@takes_settings(default_role=RoleName.MINER)
def command(
    settings: NodeSettings,
    run: options.RunFileOption = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, help="How long to measure, after a warm-up.")
    ] = 20.0,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how many tokens a second this machine would contribute. Needs no wallet."""
    from node.owner.recipes.demo import demo_spec
    from node.system.logs import set_up_logging
    from node.system.signals import run_until_stopped
    from protocol.spec.documents import load_spec

    start_ranks(settings)
    set_up_logging("warning")
    spec = load_spec(run) if run else demo_spec()

    from node.tools.bench import measure
    from protocol.training.parallel import follow_rank_zero, is_follower

    if is_follower():
        follow_rank_zero()
        return
    if run is None and settings.target != Target():
        spec = run_until_stopped(_fetch_spec(settings))
    _show(spec, measure(spec, settings, seconds), settings.gpus, as_json)


def _show(spec: "RunSpec", speed: "Speed", gpus: int, as_json: bool) -> None:
    from node.owner.recipes.needs import BLOCK_SECONDS

    rate, blocks = speed.tokens_per_second, spec.blocks_per_round
    if as_json:
        facts = {"run": spec.name, "gpus": gpus, **vars(speed), "tokens_per_second": rate}
        typer.echo(json.dumps({"version": 1, **facts}))
        return
    show_rows(
        {
            "Run": f"{spec.name}, {speed.parameters:,} parameters",
            "Device": speed.device if gpus == 1 else f"{gpus} x {speed.device}",
            "Measured": f"{speed.steps:,} inner steps in {speed.seconds:.1f} s",
            "Speed": f"{rate:,.0f} tokens a second",
            "A round": f"{rate * blocks * BLOCK_SECONDS:,.0f} tokens in {blocks} blocks of "
            f"{BLOCK_SECONDS} s",
        }
    )


async def _fetch_spec(settings: NodeSettings) -> "RunSpec":
    from node.app.backend import find_run, open_backend
    from node.devnet.client import IfAbsent
    from node.system.home import Home

    home = Home.open(settings.home)
    async with open_backend(home, settings.target, IfAbsent.OPEN) as backend:
        return (await find_run(home, backend.hub(None), await backend.repo())).spec
