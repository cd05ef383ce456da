"""The program: its commands, and how it ends."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from node.cli import (
    amend,
    bench,
    dashboard,
    data,
    demo,
    devnet,
    doctor,
    download,
    eval,
    explain,
    init,
    inspect,
    launch,
    pages,
    run,
    sample,
    status,
    verify,
)
from node.cli.arguments import normalise
from node.cli.nodejs import hand_over, is_for_nodejs
from node.cli.options import setting
from node.system.configuration import load_files
from node.system.providers import find_rental
from node.system.redaction import keep_secret, redact
from node.system.signals import Stopped, stop_on_signals
from protocol import __version__
from protocol.base.errors import InvalidError, OperatorError, UnavailableError

EXIT_OPERATOR = 1
EXIT_BUG = 70
EXIT_UNAVAILABLE = 75

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_FOR_OPERATORS = (demo, doctor, bench, run, status, dashboard, explain, verify)
_FOR_OWNERS = (devnet, init, inspect, launch, amend, pages, download, eval, sample)
for module in (*_FOR_OPERATORS, *_FOR_OWNERS):
    app.command(module.__name__.rpartition(".")[2])(module.command)
app.add_typer(data.app, name="data")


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
    """Train one language model with strangers, on a Bittensor subnet. Start with `node demo`."""
    load_files(config, _variables(context.command), os.environ)
    keep_secret(os.environ.get("SWARM_HOTKEY", ""))
    rental = find_rental(os.environ)
    if rental and rental.home and not os.environ.get("SWARM_HOME"):
        os.environ["SWARM_HOME"] = str(rental.home)


def _variables(command: object) -> set[str]:
    """Those of its options, and of the commands under it."""
    named = (parameter.envvar or () for parameter in getattr(command, "params", ()))
    own = {name for names in named for name in ([names] if isinstance(names, str) else names)}
    return own.union(*map(_variables, getattr(command, "commands", {}).values()))


def main() -> None:
    run_program(lambda: _dispatch(Path(sys.argv[0]), sys.argv[1:]))


def _dispatch(program: Path, arguments: list[str]) -> None:
    commands = [each.name or "" for each in app.registered_commands]
    commands += [each.name or "" for each in app.registered_groups]
    if program.name == "node" and is_for_nodejs(arguments, commands):
        hand_over(str(program), arguments)
    app(normalise(arguments), prog_name="swarm-node" if program.name == "swarm-node" else "node")


def run_program(program: Callable[[], object]) -> NoReturn:
    """Ends the process without waiting for threads, which may be deep in a step or a download."""
    stop_on_signals()
    code = _exit_code(program)
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except (OSError, ValueError):
            code = code or EXIT_OPERATOR
    os._exit(code)


def _exit_code(program: Callable[[], object]) -> int:
    try:
        program()
    except SystemExit as exit:
        return exit.code if isinstance(exit.code, int) else int(exit.code is not None)
    except Stopped as stop:
        return stop.exit_code
    except (OperatorError, InvalidError) as error:
        return _fail(str(error), EXIT_OPERATOR)
    except UnavailableError as error:
        return _fail(f"{error}; try again later", EXIT_UNAVAILABLE)
    except OSError as error:
        return _fail(f"{error}; check the path, its permissions and the free space", EXIT_OPERATOR)
    except Exception:  # noqa: BLE001  (a bug: say so loudly, and do not hang on a thread)
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return _fail("this is a bug in swarm-node; please report it with the lines above", EXIT_BUG)
    return 0


def _fail(message: str, code: int) -> int:
    print(f"error: {redact(message)}", file=sys.stderr)
    return code
