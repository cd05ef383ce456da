"""How far a run has come, for those who read it and do not follow its seals as a peer does."""

from protocol.messages import Anchor, Seal, anchor_of
from protocol.run import Run
from protocol.state.archive import Archive, open_seal


async def note_progress(archive: Archive, head: Anchor, block: int) -> None:
    """Tells the run how many rounds were sealed. `head` is the chain's at that block."""
    note_newest(archive.run, await _newest_seal(archive), head, block)


def note_newest(run: Run, newest: Seal, head: Anchor, block: int) -> None:
    """The same, with the newest seal that the Hub has.

    The Hub may be behind the chain. We take the rounds between the two for sealed, except that only
    a seal that we have read can end the run.
    """
    if newest.round < head.round:
        budget = run.budget_at(newest)
        turn = newest.turn + head.round - newest.round
        turn = min(turn, max(budget - 1, newest.turn)) if budget else turn
        newest = newest.model_copy(update={"round": head.round, "turn": turn})
    run.note_head(newest, run.passed_at(block))


async def _newest_seal(archive: Archive) -> Seal:
    run, commit = archive.run, await archive.latest()
    number = (await archive.index(commit)).round
    if number > run.origin.round and not run.is_void(number):
        return (await archive.seal(commit, number)).message
    if run.origin == anchor_of(run.genesis):
        return run.genesis.message
    return open_seal(run, await archive.anchored_seal(run.origin), run.origin.round).message
