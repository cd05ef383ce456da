"""A follower keeps its link busy: it starts the next syncs before it has applied the last."""

import pytest

from protocol.swarm.requests import Kind
from protocol.sync.follower import FETCHED_AHEAD
from protocol.sync.sync import Sync
from tests.simulation import invariants
from tests.simulation.world import simulate

QUICK = {"validators": 1, "coordinators": 1, "miners": 3, "step_blocks": 1}


def note_starts(peer):
    """For each sync that the peer starts: how many before it are not applied yet."""
    starts = []

    def make_sync(plan, roster, context):
        starts.append(plan.sync - peer.log.tip.syncs)
        return Sync(plan, roster, context)

    peer.follower.make_sync = make_sync
    return starts


@pytest.mark.parametrize(("fragments", "unapplied"), [(4, 2), (2, 1), (1, 0)])
def test_a_sync_starts_with_its_record_unless_its_fragment_has_yet_to_move(fragments, unapplied):
    async def story(world):
        world.start_all()
        await world.reach(world.run.start_block + 2)
        starts = note_starts(world.miners[0].peer)
        await world.reach(world.block + 8)
        assert max(starts) == unapplied

    simulate(story, spec={"update": {"fragments": fragments}}, **QUICK)


def test_a_backlog_comes_in_one_reply_and_its_results_side_by_side():
    async def story(world):
        world.start_all()
        late, coordinator, asked = world.miners[0], world.validators[0], []
        await world.reach(world.run.start_block + 2)
        late.freeze()
        await world.reach(world.block + 30)
        assert coordinator.peer.log.tip.syncs - late.peer.log.tip.syncs > 8
        ask, starts = late.peer.rpc.ask, note_starts(late.peer)

        async def noting(hotkey, request, limit):
            asked.append(request.kind)
            return await ask(hotkey, request, limit)

        late.peer.rpc.ask = noting
        late.thaw()
        await world.reach(world.block + 6)
        assert coordinator.peer.log.tip.syncs - late.peer.log.tip.syncs <= 1
        assert Kind.RECORDS in asked and asked.count(Kind.BLOB) <= 2
        assert max(starts) == FETCHED_AHEAD
        invariants.check_safety(world)

    simulate(story, **QUICK)
