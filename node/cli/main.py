"""The program: its commands, and how a command line reaches them."""

import os
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from node.cli import data, devnet, hosts, observers, operators, owners, planning
from node.cli.nodejs import hand_over, is_for_nodejs
from node.cli.options import setting
from node.system.configuration import load_files
from node.system.heartbeat import beating
from node.system.providers import find_rental
from node.system.quotas import fit_threads
from node.system.redaction import keep_secret
from node.system.signals import run_program
from protocol import __version__
from protocol.base.progress import doing

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": devnet.demo_command,
    "doctor": operators.doctor_command,
    "bench": operators.bench_command,
    "run": operators.run_command,
    "status": operators.status_command,
    "host": hosts.host_command,
    "invite": hosts.invite_command,
    "revoke": hosts.revoke_command,
    "members": hosts.members_command,
    "restore": hosts.restore_command,
    "dashboard": observers.dashboard_command,
    "explain": observers.explain_command,
    "verify": observers.verify_command,
    "devnet": devnet.devnet_command,
    "plan": planning.plan_command,
    "init": planning.init_command,
    "inspect": owners.inspect_command,
    "launch": owners.launch_command,
    "amend": owners.amend_command,
    "upgrade": owners.upgrade_command,
    "pages": observers.pages_command,
    "download": observers.download_command,
    "eval": observers.eval_command,
    "sample": observers.sample_command,
}
"""In the order of `--help`."""
for name, command in _COMMANDS.items():
    app.command(name)(command)
app.add_typer(data.app, name="data")

_DOING = {
    "doctor": "checking",
    "bench": "measuring this machine's speed",
    "run": "starting the node",
    "host": "starting the host",
    "invite": "waiting for the host to start",
    "revoke": "reading the run",
    "members": "reading the run",
    "restore": "restoring the run",
    "explain": "reading the run's verdicts",
    "verify": "fetching and checking the round",
    "plan": "planning",
    "init": "planning",
    "inspect": "reading the model",
    "launch": "launching the run",
    "amend": "amending the run",
    "upgrade": "upgrading the run",
    "pages": "rebuilding the pages",
    "download": "fetching and saving the model",
    "eval": "loading and scoring the model",
    "sample": "loading the model, and sampling",
    "data": "working through the data",
}
"""What a command says during a silence that no part of it has named. Those that serve or watch
until they are stopped have no entry."""

OLDER_FLAGS = {
    "--wallet.name": "--wallet",
    "--wallet.hotkey": "--wallet-hotkey",
    "--wallet.path": "--wallet-path",
    "--subtensor.network": "--network",
    "--subtensor.chain_endpoint": "--network",
    "--axon.port": "--port",
    "--dht.port": "--port",
    "--axon.external_ip": "--external-ip",
    "--dht.ip": "--external-ip",
    "--axon.external_port": "--external-port",
}
"""Older command lines often have both flags of one setting. The later one here wins."""


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"swarm-node {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    config: Annotated[
        Path | None,
        setting(
            "--config",
            "Settings as YAML or NAME=value; `none` also ignores ./.env.",
            metavar="FILE",
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train one language model together, on a subnet or in private. Start with `node demo`."""
    load_files(config, _variables(context.command), os.environ)
    keep_secret(os.environ.get("SWARM_HOTKEY", ""))
    fit_threads(os.environ)
    rental = find_rental(os.environ)
    if rental and rental.home and not os.environ.get("SWARM_HOME"):
        os.environ["SWARM_HOME"] = str(rental.home)
    is_first_rank = os.environ.get("RANK", "0") == "0"
    if is_first_rank and os.environ.get("SWARM_PROGRESS") != "none":
        context.with_resource(beating())
    if what := _DOING.get(context.invoked_subcommand or ""):
        context.with_resource(doing(what))


def _variables(command: object) -> set[str]:
    """The environment variables that a command and its subcommands read."""
    named = (parameter.envvar or () for parameter in getattr(command, "params", ()))
    own = {name for names in named for name in ([names] if isinstance(names, str) else names)}
    return own.union(*map(_variables, getattr(command, "commands", {}).values()))


def main() -> None:
    run_program(_dispatch)


def _dispatch() -> None:
    program, arguments = Path(sys.argv[0]), sys.argv[1:]
    if program.name == "node" and is_for_nodejs(arguments, [*_COMMANDS, "data"]):
        hand_over(str(program), arguments)
    app(normalise(arguments), prog_name="swarm-node" if program.name == "swarm-node" else "node")


def normalise(arguments: Sequence[str]) -> list[str]:
    """Moves `--config` before the command, and gives the older flags today's names."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    rest, found = _extract(arguments[:end], {"--config", *OLDER_FLAGS})
    config = [f"--config={found['--config']}"] if "--config" in found else []
    renamed = {new: found[old] for old, new in OLDER_FLAGS.items() if old in found}
    given = {word.partition("=")[0] for word in rest}
    added = [f"{flag}={value}" for flag, value in renamed.items() if flag not in given]
    return [*config, *rest, *added, *arguments[end:]]


def _extract(arguments: Sequence[str], flags: Collection[str]) -> tuple[list[str], dict[str, str]]:
    """Takes these flags' values out. A flag with no value stays in, for the parser to refuse."""
    rest, found, waiting = [], {}, list(arguments)
    while waiting:
        word = waiting.pop(0)
        flag, joined, value = word.partition("=")
        if flag in flags and joined:
            found[flag] = value
        elif flag in flags and waiting and not waiting[0].startswith("--"):
            found[flag] = waiting.pop(0)
        else:
            rest.append(word)
    return rest, found
