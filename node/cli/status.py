"""`node status`."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from node.cli import options
from node.system.settings import DEFAULT_HOME
from protocol.base.errors import OperatorError

WATCH_SECONDS = 1.0

Status = dict[str, Any]


def command(
    wallet_hotkey: options.HotkeyOption = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
    as_json: options.JsonOption = False,
    home: options.HomeOption = DEFAULT_HOME,
) -> None:
    """Report on the nodes that run in this home."""

    def ask() -> list[Status]:
        return _ask(home, wallet_hotkey)

    if as_json:
        print(json.dumps(_the_one(ask())), flush=True)
        while watch:
            time.sleep(WATCH_SECONDS)
            print(json.dumps(_the_one(ask())), flush=True)
    elif watch:
        _watch(ask)
    else:
        from rich.console import Console

        from node.monitor.terminal import render

        Console().print(render(ask()))


def _ask(home: Path, wallet_hotkey: str | None) -> list[Status]:
    from node.monitor.running import ask_status, listings
    from node.system.home import Home

    listed = sorted(listings(Home(home.expanduser()).running), key=lambda each: each.name)
    asked = (ask_status(each) for each in listed if wallet_hotkey in (None, each.name, each.hotkey))
    statuses = [status for status in asked if status]
    if not statuses:
        which = f"no node with the hotkey {wallet_hotkey!r}" if wallet_hotkey else "no node"
        raise OperatorError(
            f"{which} is running in {home}; start one with `node run`, or check --home"
        )
    return statuses


def _watch(ask: Callable[[], list[Status]]) -> None:
    """Outlasts a node's restart. Into a pipe it prints again only when a round or phase changes."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from node.monitor.terminal import render

    console, statuses = Console(), ask()
    view, printed = render(statuses), None
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            news = [(each["round"], each["phase"], each.get("verdicts")) for each in statuses]
            if console.is_interactive:
                live.update(view, refresh=True)
            elif news != printed:
                console.print(view, "")
                printed = news
            time.sleep(WATCH_SECONDS)
            try:
                statuses = ask()
                view = render(statuses)
            except OperatorError:
                statuses, view = [], Text("No node answers; waiting for one.")


def _the_one(statuses: list[Status]) -> Status:
    """Of several, the one that was started with no --wallet-hotkey."""
    unnamed = [status for status in statuses if status["name"] == status["role"]]
    candidates = statuses if len(statuses) == 1 else unnamed
    if len(candidates) != 1:
        names = ", ".join(status["name"] for status in statuses)
        raise OperatorError(f"several nodes are running ({names}); choose one with --wallet-hotkey")
    if candidates[0]["state_digest"] is None:
        raise OperatorError(f"{candidates[0]['name']} is still starting; ask again in a moment")
    return candidates[0]
