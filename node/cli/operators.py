"""The commands of whoever runs a miner or a validator: `doctor`, `bench`, `run` and `status`."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer

from node.app.checks.findings import Finding, Level
from node.cli import options
from node.cli.display import show_rows, show_wrapped
from node.cli.node_options import takes_settings
from node.cli.options import LogLevel, setting
from node.system.heartbeat import hush
from node.system.home import Home
from node.system.logs import set_up_logging
from node.system.redaction import redact, redact_json
from node.system.settings import DEFAULT_HOME, NodeSettings, RoleName, Target
from node.system.signals import Stopped, run_until_stopped
from protocol.base.errors import OperatorError
from protocol.base.platform.linux import end_with_parent

if TYPE_CHECKING:
    from node.tools.bench import Speed
    from protocol.spec import RunSpec

_PRIVATE_CHECKS = {"coldkey": "", "hub": "storage", "chain": "host"}
"""How `doctor` shows these checks in a private run."""


@takes_settings(default_role=RoleName.MINER)
def doctor_command(settings: NodeSettings, as_json: options.JsonOption = False) -> None:
    """Check a set-up, before you pay to register. Takes the options of `node run`."""
    from node.backends import open_backend
    from node.tools.doctor import Examination

    def show(finding: Finding) -> None:
        check = finding.check
        if settings.target.is_private:
            check = _PRIVATE_CHECKS.get(check, check)
        if check and not as_json:
            level = (
                finding.level if finding.level in (Level.OK, Level.SKIP) else finding.level.upper()
            )
            show_wrapped(redact(finding.text), f"{level:<5} {check:<13} ")

    set_up_logging("error")
    findings = run_until_stopped(Examination(settings, open_backend, show).run())
    if as_json:
        found = redact_json([asdict(each) for each in findings])
        typer.echo(json.dumps({"version": 1, "findings": found}))
    if failed := [each.check for each in findings if each.level is Level.FAIL]:
        raise OperatorError(f"these checks failed: {', '.join(failed)}; each names its cure above")


@takes_settings(default_role=RoleName.MINER)
def bench_command(
    settings: NodeSettings,
    run: options.RunFileOption = None,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=3600, help="How long to measure, after a warm-up.")
    ] = 20.0,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how many tokens a second this machine would contribute. Needs no wallet."""
    from node.owner.recipes.demo import demo_spec
    from node.owner.spec_file import load_spec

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
    _show_speed(spec, measure(spec, settings, seconds), settings.gpus, as_json)


def _show_speed(spec: "RunSpec", speed: "Speed", gpus: int, as_json: bool) -> None:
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
    from node.backends import open_backend
    from node.system.backend import find_run

    home = Home.open(settings.home)
    async with open_backend(home, settings.target) as backend:
        return (await find_run(home, backend.hub(None), await backend.repo())).spec


@takes_settings()
def run_command(
    settings: NodeSettings,
    log_level: options.LogLevelOption = LogLevel.INFO,
    log_json: options.LogJsonOption = False,
    wandb: Annotated[
        str | None,
        setting("--wandb", "Log each round to Weights & Biases.", metavar="[ENTITY/]PROJECT"),
    ] = None,
) -> None:
    """Run a miner or a validator. With no run named, in this home's private run or devnet."""
    options.set_up_log(log_level, log_json)
    with suppress(Stopped):  # being told to stop is how a node ends well
        start_ranks(settings)
        _run(replace(settings, wandb=wandb))


def _run(settings: NodeSettings) -> None:
    from protocol.training.parallel import dismiss_followers, follow_rank_zero, is_follower

    if is_follower():
        follow_rank_zero()
        return

    from node.app.roles import build_role
    from node.app.runtime import run_node
    from node.backends import backend_for
    from protocol.peer import Peer, Role
    from protocol.state.shard_cache import ShardCache

    has_built = False

    async def build(peer: Peer, shards: ShardCache, settings: NodeSettings) -> Role:
        nonlocal has_built
        has_built = True
        return await build_role(peer, shards, settings)

    try:
        run_until_stopped(run_node(settings, backend_for(settings.role), build))
    except Stopped:
        if not has_built:
            with suppress(RuntimeError):  # the same signal may have ended them already
                dismiss_followers()


def start_ranks(settings: NodeSettings) -> None:
    """For `--gpus N`, runs the command once for each GPU, and does not return."""
    if settings.gpus == 1:
        return
    if "RANK" in os.environ:
        end_with_parent()  # or a killed torchrun would leave its ranks with the cards and the home
        return

    from node.system.torchrun import run_ranks

    hush()  # rank 0 says what it is doing
    run_ranks(settings.gpus, ["-m", "node", *sys.argv[1:]])


def status_command(
    wallet_hotkey: options.HotkeyOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    as_json: options.JsonOption = False,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Report on the nodes that run in this home."""
    from node.cli import status

    status.report(home, wallet_hotkey, watch=watch, as_json=as_json)
