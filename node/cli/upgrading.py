"""`node upgrade` on a subnet, a devnet or a host: each is opened as its owner."""

from contextlib import ExitStack
from functools import partial

from node.backends import open_backend
from node.devnet.access import IfAbsent, reach_devnet, running_devnet
from node.devnet.client import OwnerBackend
from node.host.members import HOST_NAME
from node.host.upgrading import as_stopped_host
from node.system.backend import Backend, PublicBackend, find_run
from node.system.home import Home, exclusive
from node.system.settings import RoleName, Target, WalletChoice
from protocol.base.errors import OperatorError
from protocol.upgrade.run import OldRun


async def upgrade(home: Home, target: Target, choice: WalletChoice) -> str:
    async with open_backend(home, target, IfAbsent.SHOW) as backend:
        run = await find_run(home, backend.hub(None), await backend.repo(), to_read=True)
    if not isinstance(run, OldRun):
        return f"{run.repo} plays today's protocol already; nothing was changed."
    target, as_owner = target.in_home(home.root), partial(_upgrade, home, run, choice)
    if target.is_private:
        if target.membership != HOST_NAME:
            raise OperatorError("only its host upgrades a private run; run this in the host's home")
        return await as_stopped_host(home, partial(as_owner, True))
    if not target.is_devnet:
        return await as_owner(False, PublicBackend(home, target))
    is_stopped = await running_devnet(home) is None
    async with reach_devnet(home, None, IfAbsent.OPEN) as info:
        return await as_owner(is_stopped, OwnerBackend(home, info))


async def _upgrade(
    home: Home, run: OldRun, choice: WalletChoice, is_stopped: bool, backend: Backend
) -> str:
    from node.owner.launching.upgrade import upgrade  # it needs torch, which a refusal does not

    owner, folders = await backend.wallet(choice, RoleName.VALIDATOR), home.states(run.id)
    with ExitStack() as locks:
        for node in (folder.parent for folder in folders):
            taken = f"the node with hotkey {node.name} still runs in {home.root}; stop it first"
            locks.enter_context(exclusive(node / "lock", taken))
        async with backend.chain(run.network, run.netuid, owner) as chain:
            hub = backend.hub(owner)
            return await upgrade(
                run, owner.hotkey, hub, chain, folders, home.root, is_stopped=is_stopped
            )
