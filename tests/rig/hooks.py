"""All that differs between a forked node and an operator's: it trains slowly, and obeys orders.

An order is a JSON file, which the process removes as it obeys. No decision of a node is changed.
"""

import asyncio
import json
import math
import os
import signal
import time
from pathlib import Path

from node.devnet.chain.server import Fault
from node.devnet.server import Devnet
from node.miner.inner_loop import InnerLoop
from node.miner.loop import Miner
from protocol.state.journal import Journal
from protocol.swarm.committer import Committer
from protocol.sync.sync import Sync


def install(orders: str, step_seconds: float = 1, busy: float = 0) -> None:
    _pace_training(step_seconds)
    _draw_out_steps(busy)
    _strike_when_ordered(Path(orders))
    _let_the_devnet_obey(Path(orders))


def _pace_training(seconds: float) -> None:
    """A GPU would leave the processor free. Miners that train on it would take all of it."""
    step, due = InnerLoop.step, {}

    def paced(inner_loop):
        if time.monotonic() < due.get(inner_loop, 0):
            return False
        due[inner_loop] = time.monotonic() + seconds
        return step(inner_loop)

    InnerLoop.step = paced


def _draw_out_steps(seconds: float) -> None:
    """As on a slow machine, the training thread does nothing else meanwhile."""
    train = InnerLoop._train

    def slow(*arguments):
        time.sleep(seconds)
        train(*arguments)

    InnerLoop._train = slow


def _strike_when_ordered(orders: Path) -> None:
    """From within, because a phase may be over in a millisecond. Beside the journal's phases there
    are `announced`, `reducing`, and the moments just before and after the anchor is written."""
    enter, announce, anchor = Journal.enter, Miner.announce, Committer.anchor
    merge = Sync.merge

    def reach(round, phase):
        order = json.loads(orders.read_bytes()) if orders.exists() else None
        if order and (order["round"], order["phase"]) == (round, phase):
            orders.unlink()
            # A frozen machine freezes p2pd too. A killed node must take it along by itself.
            send = os.killpg if order["signal"] == signal.SIGSTOP else os.kill
            send(os.getpid(), order["signal"])

    def entering(journal, phase, *arguments, **options):
        enter(journal, phase, *arguments, **options)
        reach(journal.current.round, phase)

    async def announcing(miner, round, manifest):
        await announce(miner, round, manifest)
        reach(round.number, "announced")

    async def anchoring(committer, written, *rest):
        reach(written.round, "anchoring")
        await anchor(committer, written, *rest)
        reach(written.round, "anchored")

    def reducing(sync, *arguments):
        reach(sync._context.run.round_at(sync._context.clock.block), "reducing")
        return merge(sync, *arguments)

    Journal.enter, Miner.announce, Committer.anchor = entering, announcing, anchoring
    Sync.merge = reducing


def _let_the_devnet_obey(orders: Path) -> None:
    start_clock, tasks = Devnet.start_clock, []

    async def listen(devnet):
        while True:
            await asyncio.sleep(0.02)
            if orders.exists():
                _obey(devnet, **json.loads(orders.read_bytes()))
                orders.unlink()

    def starting(devnet):
        start_clock(devnet)
        tasks.append(asyncio.create_task(listen(devnet)))

    Devnet.start_clock = starting


def _obey(devnet, hub=None, chain=None, skip_to=0) -> None:
    """Every order ends the faults of the one before."""
    faults = devnet.hub.faults
    faults.clear()
    if hub == "stale":
        faults.stale = True
    elif hub == "hang":
        faults.hang(times=math.inf)
    elif hub:
        match = "POST .*/commit/" if hub == 412 else ""
        faults.answer(hub, retry_after=2 if hub == 429 else None, match=match, times=math.inf)
    devnet.chain.inject(Fault[chain.upper()] if chain else None)
    while devnet.chain.ledger.finalized < skip_to:
        devnet.chain.tick()
