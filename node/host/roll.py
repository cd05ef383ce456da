"""The host's guests by name, with what each has contributed, and what the run loses with a guest
that coordinated."""

from collections.abc import Collection

from node.host.members import Members, find_host
from node.host.membership import own_member
from node.host.serving import open_own_run
from node.monitor.guests import Guest, read_guests
from node.monitor.observer import observe
from node.owner.launching.revising import earliest_round
from node.system.backend import find_run
from node.system.home import Home
from protocol.run import Run
from protocol.state.archive import Archive
from protocol.state.progress import note_progress


async def read_roll(home: Home) -> list[Guest]:
    is_launched, listed = find_host(home).repo, Members(home).guests()
    if not is_launched:
        return [Guest(**each) for each in listed]
    async with open_own_run(home, "validator") as backend:
        hub = backend.hub(None)
        run = await find_run(home, hub, await backend.repo())
        return await read_guests(listed, Archive(run, hub))


async def read_coordinator_warning(home: Home) -> str | None:
    async with open_own_run(home, "validator") as backend:
        hub = backend.hub(None)
        run = await find_run(home, hub, await backend.repo())
        async with backend.chain(run.network, run.netuid, None) as chain:
            observer = await observe(run, hub, chain)
        await note_progress(observer.archive, observer.view.head, observer.view.block)
        now = run.round_at(observer.clock.block)
    present = {*Members(home).joined(), str(own_member(find_host(home), "validator").hotkey)}
    return coordinator_warning(run, present, earliest_round(now))


def coordinator_warning(run: Run, present: Collection[str], number: int) -> str | None:
    """Warns if a round from `number` on needs coordinators that are no longer members."""
    later = {each.from_round for each in run.amendments if each.from_round > number}
    for first in sorted({number, *later}):
        spec = run.spec_for(first)
        left = [hotkey for hotkey in spec.coordinators if hotkey in present]
        is_beyond_end = run.is_over(first) if first > number else run.has_ended
        if is_beyond_end or len(left) == len(spec.coordinators):
            continue
        count = f"From round {first}, {len(left)} of {len(spec.coordinators)} coordinators are left"
        effect = "the others' slots go unused"
        if len(left) < spec.votes_needed:
            effect = (
                f"a seal needs {spec.votes_needed}. The quorum is broken, so NO ROUND IS SEALED"
            )
        hotkeys = ",".join(left or run.spec.coordinators)
        when = f" --from-round {first}" if first > number else ""
        return f"{count}, and {effect} until you run:\n  node amend --coordinators {hotkeys}{when}"
    return None
