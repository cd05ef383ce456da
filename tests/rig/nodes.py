"""One `node run`, through all its processes, and what an operator could read of it."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path

from node.monitor.running import ask_status, listings
from node.system.home import Home
from protocol.base.files import write_atomically
from tests.rig.forks import Process, inside


@dataclass(eq=False)
class Node:
    name: str
    role: str
    home: Path
    arguments: list
    log_file: Path
    namespace: str | None = None
    process: Process | None = None
    hotkey: str | None = None
    repo: str | None = None
    may_end: bool = False
    disturbances: list[list[float]] = field(default_factory=list)
    """The first and last block of each time in which it cannot be expected to do its part."""

    @property
    def orders(self) -> Path:
        return self.log_file.with_suffix(".order")

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    @property
    def is_recovering(self) -> bool:
        return bool(self.disturbances) and self.disturbances[-1][1] == math.inf

    def order(self, **order) -> None:
        write_atomically(self.orders, json.dumps(order).encode(), durable=False)

    def status(self) -> dict | None:
        for listing in listings(Home(self.home).running):
            if listing.name == self.name:
                with inside(self.namespace):
                    status = ask_status(listing)
                if status:
                    self.hotkey, self.repo = status["hotkey"], status["repo"] or self.repo
                return status
        return None

    def disturb(self, block: int) -> None:
        """From this block until the swarm next finds it well."""
        if not self.is_recovering:
            self.disturbances.append([block, math.inf])

    def was_disturbed(self, first: int, last: int) -> bool:
        return any(start <= last and first <= end for start, end in self.disturbances)
