"""`node verify`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.display import show_wrapped
from node.system.settings import DEFAULT_HOME, Target

if TYPE_CHECKING:
    from node.tools.verify.replay import Check, Verification

EXIT_DIFFERS = 3
EXIT_UNCHECKED = 4

_MARKS = {"same": "ok", "unchecked": "NOT CHECKED", "differs": "DIFFERS"}


def command(
    round: Annotated[
        int | None, typer.Option(min=0, help="By default, the last round on the Hub.")
    ] = None,
    as_json: options.JsonOption = False,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Replay a round from its seal and blobs. Needs no wallet.

    Exits with 3 if something differs, and with 4 if something is no longer kept.
    """
    from node.monitor.observer import open_observer
    from node.system.home import Home
    from node.system.logs import set_up_logging
    from node.system.signals import run_until_stopped

    async def replay(home: Home) -> "Verification":
        async with open_observer(home, Target(repo, network, netuid, devnet)) as observer:
            from node.tools.verify.replay import verify  # it needs torch, which a refusal does not

            show = (lambda _: None) if as_json else _show_check
            with tempfile.TemporaryDirectory(prefix="verify-", dir=home.root) as scratch:
                return await verify(observer, round, Path(scratch), show)

    set_up_logging()
    result = run_until_stopped(replay(Home.open(home)))
    print(result.model_dump_json() if as_json else f"\n{_conclusion(result)}")
    raise typer.Exit({"differs": EXIT_DIFFERS, "unchecked": EXIT_UNCHECKED}.get(result.outcome, 0))


def _show_check(check: "Check") -> None:
    show_wrapped(check.text, f"{check.name:<15}{_MARKS[check.outcome]:<13}")


def _conclusion(result: "Verification") -> str:
    subject = f"Round {result.round} of {result.run}"
    if result.outcome == "differs":
        return (
            f"{subject} does NOT verify; the first difference is in its {result.checks[-1].name}."
        )
    digest = result.state_digest
    replayed = f"\nThe replay gives the sealed state digest, {digest}" if digest else ""
    if result.outcome == "same":
        return f"{subject} is verified.{replayed}"
    missing = ", ".join(check.name for check in result.checks if check.outcome == "unchecked")
    return f"{subject} is NOT fully checked. Left out: {missing}.{replayed}"
