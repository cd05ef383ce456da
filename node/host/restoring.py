"""`node restore`: going on with a run from a backup of its host's home.

What happened after the backup is unknown, so none of it may count. Only the guests that the owner
names stay. The clock moves past any block that the lost host can have made, and a rollback to the
backup's checkpoint makes all rounds until then void. So members drop their later seals as they do
after any rollback. Void rounds spend none of the run's budget or schedule.
"""

import math
import time
from collections.abc import Collection

from node.host.backend import PrivateBackend, connect
from node.host.identity import Identity
from node.host.members import Members
from node.host.roll import coordinator_warning
from node.host.server import HostServer
from node.host.serving import answering, find_launched, open_server, own_membership
from node.host.start import hold_home
from node.owner.launching import revising
from node.owner.launching.amend import current_round, put_in_force, read_amendments, rollback_to
from node.system.backend import find_run
from node.system.home import Home
from node.system.serving import bind
from node.system.settings import RoleName, WalletChoice
from protocol.base.errors import OperatorError
from protocol.base.tasks import first_of
from protocol.messages import Amendment
from protocol.state.archive import Archive

CLOCK_MARGIN = 1.1
"""A host makes at most a block in each block's time. This allows for clocks that differ, and puts
a second restore from the same backup beyond the first."""


async def note_moved(home: Home) -> str:
    with hold_home(home):
        server = _open(home, find_launched(home))
        await server.chain.resume()
        server.timeline.note_moved()
    return "This home is now the run's host. Start it with `node host`, and never the old one."


async def restore(home: Home, keep: Collection[str] | None) -> str:
    """It can be repeated, and until it has ended the host does not start."""
    identity, said = find_launched(home), []
    with hold_home(home), bind("127.0.0.1", 0, "--home") as listener:
        server, members = _open(home, identity), Members(home)
        staying = _staying(members, keep)
        server.timeline.note_behind(0)
        members.keep_only(staying)
        membership = own_membership(identity, "owner", listener.getsockname())

        async def as_owner() -> None:
            async with connect(membership) as backend:
                said.extend(await _go_back(home, server, backend))

        async with answering(home, server, listener):
            await first_of(server.chain.run(), as_owner())
        server.timeline.begin_again()
    guests = f"Still members: {', '.join(sorted(staying)) or 'nobody'}."
    return "\n".join([*said, f"{guests} Invite others anew, and start the host with `node host`."])


def _open(home: Home, identity: Identity) -> HostServer:
    return open_server(home, identity, str(identity.repo), identity.history_bytes)


def _staying(members: Members, keep: Collection[str] | None) -> set[str]:
    joined = {each.name for each in members.joined().values()}
    names = {each.strip().lower() for each in keep or ()} - {""}
    if (keep is None and joined) or names - joined:
        raise OperatorError(
            f"the backup's members are {', '.join(sorted(joined)) or 'none'}, and it cannot know "
            'whom you revoked since; name those of them who stay with --keep NAME,NAME or --keep ""'
        )
    return names


async def _go_back(home: Home, server: HostServer, backend: PrivateBackend) -> list[str]:
    owner, hub = await backend.wallet(WalletChoice(), RoleName.VALIDATOR), backend.hub(None)
    run = await find_run(home, hub, await backend.repo())
    async with backend.chain(run.network, run.netuid, owner) as chain:
        await read_amendments(run, owner.hotkey.ss58_address, hub, chain)
        archive = Archive(run, hub)
        index = await archive.index(await archive.latest())
        number = run.origin.round if run.is_void(index.checkpoint) else index.checkpoint
        target = await rollback_to(run, number, hub)

        elapsed = max(time.time() - await server.files.last_change(), 0)
        known = max(server.chain.block, server.timeline.known_block, run.boundary(index.round))
        lost = math.ceil(CLOCK_MARGIN * elapsed / server.chain.rules.block_seconds)
        await server.chain.skip_to(known + lost + run.spec.blocks_per_round)

        now = await current_round(run, chain)
        amendment = Amendment(from_round=revising.earliest_round(now), rollback=target)
        revised = revising.add(run, amendment, now)
        await put_in_force(run, revised, amendment.from_round, owner.hotkey, hub, chain)
        # Nobody is served before the amendment stands, so nobody needs its notice.
        await server.chain.skip_to(run.boundary(amendment.from_round - 1))
    goes_on = f"goes on with round {amendment.from_round}"
    if run.has_ended:
        goes_on = "has ended"
    elif run.last_round:
        goes_on += f", to end with round {run.last_round}"
    warning = coordinator_warning(run, server.members.joined(), amendment.from_round)
    said = f"The run is back at the weights of round {target.round}, and {goes_on}."
    return [said, *filter(None, [warning])]
