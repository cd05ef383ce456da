"""`node explain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from node.cli import options
from node.cli.display import show_wrapped
from node.system.settings import DEFAULT_HOME, Target

if TYPE_CHECKING:
    from node.tools.explain.explanation import Explanation


def command(
    who: Annotated[str, typer.Argument(metavar="UID|HOTKEY", help="A UID, or a hotkey's address.")],
    round: Annotated[
        int | None, typer.Option(min=1, help="As of this round; by default the last one judged.")
    ] = None,
    as_json: options.JsonOption = False,
    repo: options.RepoOption = None,
    network: options.NetworkOption = None,
    netuid: options.NetuidOption = None,
    devnet: options.DevnetOption = None,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Say why a miner earns what it does, and what to change. Needs no wallet."""
    from node.monitor.observer import open_observer
    from node.system.home import Home
    from node.system.logs import set_up_logging
    from node.system.signals import run_until_stopped
    from node.tools.explain.gathering import explain, parse_subject

    subject = parse_subject(who)

    async def ask() -> "Explanation":
        async with open_observer(Home.open(home), Target(repo, network, netuid, devnet)) as seen:
            return await explain(seen, subject, round)

    set_up_logging()
    explanation = run_until_stopped(ask())
    if as_json:
        print(explanation.model_dump_json())
    else:
        _show(explanation)


def _show(explanation: "Explanation") -> None:
    from node.tools.explain.wording import sections

    print(f"UID {explanation.uid} in {explanation.run}, hotkey {explanation.hotkey}")
    print(f"as judged by validator {explanation.rounds[-1].validator}")
    for title, rows in sections(explanation).items():
        typer.secho(f"\n{title}", bold=True)
        margin = max(len(label) for label, _ in rows)
        for label, text in rows:
            show_wrapped(text, f"  {label.ljust(margin)}  " if label else "  ")
