"""`node status`: asks the nodes that run in a home, and shows their answers in a terminal.

Reasons are other people's text, and are never taken as markup.
"""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from node.cli.display import printable
from node.monitor.running import ask_status, listings
from node.system.home import Home
from protocol.base.errors import OperatorError
from protocol.base.progress import duration

Status = dict[str, Any]

WATCH_SECONDS = 1.0
SHOWN_VERDICTS = 5
_BAR_WIDTH = 20
_NEWS = ("round", "phase", "verdicts", "trouble", "run_state")
_STYLES = {"SUCCESS": "green", "FAIL": "red", "NON_PARTICIPATING": "yellow", "NOT_ALIVE": "red"}


def report(home: Path, wallet_hotkey: str | None, *, watch: bool, as_json: bool) -> None:
    ask = partial(_ask_nodes, home, wallet_hotkey)
    if as_json:
        print(json.dumps(_the_one(ask())), flush=True)
        while watch:
            time.sleep(WATCH_SECONDS)
            print(json.dumps(_the_one(ask())), flush=True)
    elif watch:
        _watch(ask)
    else:
        Console().print(render(ask()))


def _ask_nodes(home: Path, wallet_hotkey: str | None) -> list[Status]:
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
    """Outlasts a node's restart. Into a pipe it prints again only when there is news."""
    console, statuses = Console(), ask()
    view, printed = render(statuses), None
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while True:
            news = [[each.get(key) for key in _NEWS] for each in statuses]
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
    """The only node or, if there are several, the one started with no --wallet-hotkey."""
    unnamed = [status for status in statuses if status["name"] == status["role"]]
    candidates = statuses if len(statuses) == 1 else unnamed
    if len(candidates) != 1:
        names = ", ".join(status["name"] for status in statuses)
        # The members of a private run have no wallet, and so no name of their own.
        cure = "drop --json" if len(unnamed) == len(statuses) else "choose one with --wallet-hotkey"
        raise OperatorError(f"several nodes are running ({names}); {cure}")
    if candidates[0]["state_digest"] is None:
        raise OperatorError(f"{candidates[0]['name']} is still starting; ask again in a moment")
    return candidates[0]


def render(statuses: Sequence[Status]) -> RenderableType:
    """The more nodes there are, the fewer verdicts each shows."""
    verdicts = max(SHOWN_VERDICTS // len(statuses), 1)
    blocks: list[RenderableType] = []
    for status in statuses:
        table = Table.grid(padding=(0, 2))
        table.add_column(style="dim", no_wrap=True)
        table.add_column(overflow="fold")
        for label, text in (*_rows(status), *_verdicts(status, verdicts)):
            table.add_row(label, text if isinstance(text, Text) else Text(printable(text)))
        table.add_row("dashboard", Text(printable(status["url"])))
        blocks += [Text(), _title(status), Padding.indent(table, 2)]
    return Group(*blocks[1:])


def _title(status: Status) -> Text:
    uid = "" if status["uid"] is None else f", UID {status['uid']}"
    run = f" in {status['run']}" if status["run"] else ""
    name = Text(printable(status["name"]), "bold")
    return Text.assemble(name, printable(f" ({status['role']}{uid}){run}"))


def _rows(status: Status) -> Iterator[tuple[str, str | Text]]:
    rest = "; it has taken this round's steps, and rests" if status.get("resting") else ""
    yield "phase", status["phase"] + rest
    if trouble := status.get("trouble"):
        yield "not ready", Text(printable(trouble), "yellow")
    if (state := status.get("run_state")) and state["text"]:
        yield printable(state["name"]), Text(printable(state["text"]), "yellow")
    if status["state_digest"]:
        steps = f" in {count:g} outer steps" if (count := status.get("outer_steps")) else ""
        yield "round", f"{status['round']} applied{steps}, state {status['state_digest'][:12]}"
    if (left := status.get("blocks_to_boundary")) is not None:
        filled = max(_BAR_WIDTH - _BAR_WIDTH * left // status["blocks_per_round"], 0)
        wait = duration(left * status["block_seconds"])
        bar = f"[{'#' * filled:.<{_BAR_WIDTH}}]"
        blocks = f"{left} block{'s' * (left != 1)}"
        yield "boundary", f"{bar} round {status['next_round']} in {blocks}, about {wait}"
    figures = {
        "tokens/s": {
            "tokens_per_second": "{:,.0f} here",
            "swarm_tokens_per_second": "{:,.0f} by all",
        },
        "loss": {"loss": "{:.3f} in our training", "held_out_loss": "{:.3f} held out"},
        "share": {"share": "{:.2%}"} if status["role"] == "miner" else {},
    }
    for label, forms in figures.items():
        known = [form.format(status[k]) for k, form in forms.items() if status.get(k) is not None]
        if known:
            yield label, ", ".join(known)
    if sent := status.get("bytes_sent"):
        yield "traffic", f"{decimal(sent)} sent, {decimal(status['bytes_received'])} received"


def _verdicts(status: Status, count: int) -> Iterator[tuple[str, Text]]:
    verdicts = status.get("verdicts", [])[::-1][:count]
    for place, verdict in enumerate(verdicts):
        name = Text(printable(verdict["status"]), _STYLES.get(verdict["status"], ""))
        reason = printable(verdict["reason"])
        line = Text.assemble(f"round {verdict['round']} ", name, f": {reason}")
        yield "" if place else "verdicts", line
    if not verdicts:
        yield "verdicts", Text("none yet; one comes after each sealed round")
    elif verdicts[0]["status"] != "SUCCESS":
        yield "", Text(f"`node explain {status['uid']}` says what to change", "italic")
