"""The program: its commands, and how it ends."""

import logging
import os
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from node.cli import (
    amend,
    data,
    demo,
    devnet,
    eval,
    init,
    inspect,
    launch,
    pages,
    run,
    sample,
    status,
)
from node.lifetime import Stopped, stop_on_signals
from protocol import __version__
from protocol.errors import InvalidError, OperatorError, UnavailableError

EXIT_OPERATOR = 1
EXIT_BUG = 70
EXIT_UNAVAILABLE = 75

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (demo, run, status, devnet, init, inspect, launch, amend, pages, eval, sample):
    app.command(module.__name__.rpartition(".")[2])(module.command)
app.add_typer(data.app, name="data")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"swarm-node {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Train one language model with strangers, on a Bittensor subnet. Start with `node demo`."""


def main() -> None:
    run_program(lambda: app(prog_name="node"))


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
        traceback.print_exc()
        return _fail("this is a bug in swarm-node; please report it with the lines above", EXIT_BUG)
    return 0


def _fail(message: str, code: int) -> int:
    print(f"error: {message}", file=sys.stderr)
    return code
