"""Many miners in one process: `python -m tests.rig.crowd HOME NAME...`.

Each is the whole of `node run`, with its own hotkey, p2pd, port, chain client and state.
"""

import asyncio
import sys
from pathlib import Path

from node.app.roles import build_role
from node.app.runtime import run_node
from node.devnet.access import open_devnet
from node.system.logs import set_up_logging
from node.system.settings import NodeSettings, RoleName, WalletChoice
from node.system.signals import run_program, run_until_stopped
from protocol.base.tasks import all_of


async def run_miners(home: str, *names: str) -> None:
    building = asyncio.Lock()

    async def build(*arguments):
        async with building:  # transformers changes global state while it builds a model
            return await build_role(*arguments)

    def settings(name):
        return NodeSettings(RoleName.MINER, Path(home), wallet=WalletChoice(hotkey=name))

    await all_of(*(run_node(settings(name), open_devnet, build) for name in names))


if __name__ == "__main__":
    set_up_logging()
    run_program(lambda: run_until_stopped(run_miners(*sys.argv[1:])))
