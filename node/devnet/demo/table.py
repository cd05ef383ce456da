"""The demo on the terminal. Rows are printed as they come, so a pipe shows them too."""

from collections.abc import Sequence

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from node.devnet.demo.peers import Player
from node.devnet.demo.results import RoundSummary, Summary

_STYLES = {"SUCCESS": "green", "FAIL": "red", "NON_PARTICIPATING": "yellow", "NOT_ALIVE": "dim"}
_MARKS = {"SUCCESS": "+", "FAIL": "x", "NON_PARTICIPATING": "-", "NOT_ALIVE": "?"}
_FIGURES = "{:>5} {:>5} {:>11} {:>13} {:>8} "


class RoundTable:
    def __init__(self, console: Console, players: Sequence[Player]) -> None:
        self._console = console
        self._names = [player.name for player in players]
        widths = [max(len(name), len("SUCCESS")) for name in self._names]
        self._spelt_out = (
            len(_FIGURES.format(*"     ")) + sum(widths) + len(widths) - 1 <= console.width
        )
        self._spelt_out &= all(player.is_sound for player in players)
        self._widths = widths if self._spelt_out else [len(str(uid)) for uid in range(len(widths))]

    def print_head(self) -> None:
        labels = self._names if self._spelt_out else [str(uid) for uid in range(len(self._names))]
        if not self._spelt_out:
            self._print(Text("UIDs: " + ", ".join(f"{u} {n}" for u, n in enumerate(self._names))))
            self._print(Text("  ").join(Text(f"{_MARKS[s]} {s}", _STYLES[s]) for s in _MARKS))
        cells = " ".join(f"{label:<{n}}" for label, n in zip(labels, self._widths, strict=True))
        figures = _FIGURES.format("round", "block", "outer steps", "held-out loss", "moved")
        self._print(Text(figures + cells, "bold"))

    def print_round(self, round: RoundSummary) -> None:
        loss = "-" if round.eval_loss is None else f"{round.eval_loss:.4f}"
        moved = decimal(sum(peer.bytes_sent for peer in round.peers.values()))
        steps = f"{round.outer_steps:.4g}"
        line = Text(_FIGURES.format(round.round, round.block, steps, loss, moved))
        for peer, width in zip(round.peers.values(), self._widths, strict=False):
            label = peer.status if self._spelt_out else _MARKS[peer.status]
            line.append(label.ljust(width), _STYLES[peer.status]).append(" ")
        self._print(line)

    def print_verdicts(self, summary: Summary) -> None:
        """Each peer's last reason for every status that it had."""
        table = Table("UID", "peer", "weight", "verdict", "reason", box=None, pad_edge=False)
        table.columns[3].min_width = len("NON_PARTICIPATING")
        for uid, last in summary.rounds[-1].peers.items():
            had = (round.peers[uid] for round in summary.rounds if uid in round.peers)
            cells = [str(uid), last.name, f"{summary.weights.get(uid, 0):.1%}"]
            for status, reason in {peer.status: peer.reason for peer in had}.items():
                table.add_row(*cells, Text(status, _STYLES[status]), Text(reason))
                cells = ["", "", ""]
        self._console.print(table)

    def _print(self, line: Text) -> None:
        line.rstrip()
        self._console.print(line, soft_wrap=True)
