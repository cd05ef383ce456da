"""`node upgrade`: moving a run that an earlier release began to today's protocol, in its own repo.

It writes three times: the old run's last rounds and weights to the Hub, the owner's commitment to
the chain, and the new spec with its first seal to the Hub. Until that last commit the run is still
the old one, so a command that was cut off is simply run again.
"""

import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from node.owner.launching.amend import commit_pin
from node.owner.launching.launch import with_linear_rule
from node.owner.launching.limits import check_limits
from node.system.backend import PRIVATE_NETWORK
from protocol.base.errors import NotFoundError, OperatorError
from protocol.base.interfaces import Chain, Hotkey, Hub
from protocol.base.signing import digest_of
from protocol.commitments import Pin
from protocol.messages import Amendment, Amendments, Anchor, Seal, open_signed, sign
from protocol.run import Run
from protocol.spec import RunSpec
from protocol.spec.hub_plan import hub_plan
from protocol.spec.signed import dump_spec
from protocol.state import archive as paths
from protocol.state.archive import Index, amendments_path, round_path
from protocol.state.chain_view import ChainView
from protocol.state.checkpoint import CONFIG, encode_config, write_checkpoint
from protocol.state.clock import Clock
from protocol.training.model.model_files import hub_config
from protocol.upgrade.first_seal import rounds_spent, sign_first_seal
from protocol.upgrade.home import last_applied
from protocol.upgrade.run import AnyCommitments, OldRun, WholeArchive
from protocol.upgrade.weights import OldState
from validator.publishing import training_log

PATIENCE_SECONDS = 120.0
"""The longest that we wait for a round to show that nobody seals any more."""


async def upgrade(
    old: OldRun,
    owner: Hotkey,
    hub: Hub,
    chain: Chain,
    folders: Sequence[Path],
    scratch: Path,
    *,
    is_stopped: bool = False,
) -> str:
    """`folders` are those of the home's nodes for this run. `is_stopped` says that the chain is
    served to us alone, so that nobody can be sealing."""
    me, rules, archive = owner.ss58_address, await chain.rules(), WholeArchive(old, hub)
    if me != rules.owner:
        raise OperatorError(f"only the run's owner, {rules.owner}, can upgrade it; use that hotkey")
    spec, notes = _new_spec(old, me)
    check_limits(spec, rules)
    text = dump_spec(spec)
    old.amendments = await _read_amendments(archive, chain, me, digest_of(text))
    clock = Clock(chain, rules.block_seconds)
    commitments = AnyCommitments(old, chain)
    view = ChainView(old, chain, commitments, clock, archive, lambda: last_applied(folders))
    await clock.read()
    await view.read()
    now, index = old.round_at(clock.block), await archive.index(await archive.latest())
    if index.round > view.head.round and not old.is_void(index.round):
        raise OperatorError(
            f"the Hub has round {index.round}, and the chain names only round {view.head.round} by "
            "now; give a coordinator's or a miner's home with --home. Nothing was changed"
        )
    has_ended = index.final and old.is_over(now + 1)
    spent = rounds_spent(old, view.head.round, now, has_ended=has_ended)
    if not (is_stopped or old.is_over(spent + 1)):
        await _check_quiet(old, clock, view)
    with tempfile.TemporaryDirectory(dir=scratch, prefix="upgrade-") as folder:
        state = OldState(old, archive, folders, Path(folder))
        head = await state.recover(view.head)
        commit = await _publish_head(archive, state, view.head, head, Path(folder))
        pieces = await asyncio.to_thread(
            lambda: [digest_of(state.piece(head, index)) for index in range(len(head.pieces))]
        )
    run = sign_first_seal(text, head, pieces, spent, owner)
    files = await _carry_amendments(run, old.amendments, owner, hub, chain)
    files |= {paths.SPEC: text, paths.UPGRADE_SEAL: run.genesis.blob, paths.FIRST_SPEC: old.text}
    await _check_unmoved(archive, commit)
    await hub.commit(run.repo, files, "Upgrade the run", delete=state.leftovers(head.round))
    return _describe(run, notes)


def _new_spec(old: OldRun, owner: str) -> tuple[RunSpec, list[str]]:
    """It follows from the old spec alone, so that a second attempt signs the same."""
    spec, was, notes = old.spec, old.spec.inner.optimizer, []
    if old.network != PRIVATE_NETWORK and not spec.has_custom_model:
        spec = with_linear_rule(spec)
        notes.append(
            f"Validators cannot replay {was}, so miners now train with the linear rule, kron. Its "
            f"steps are as long, so the learning rate stays {spec.inner.learning_rate:g}."
        )
    elif not spec.has_custom_model:
        notes.append(f"Miners go on with {was}. It cannot be replayed, so members are trusted.")
    notes.append(
        f"A round is now many syncs, at {spec.update.bits} bit(s) up and {spec.update.result_bits} "
        f"down, with an outer momentum of {spec.update.outer_momentum:g}."
    )
    if spec.votes_needed > old.quorum(0):
        notes.append(f"A seal now needs {spec.votes_needed} of the coordinators behind it.")
    return spec.model_copy(update={"owner": owner, "upgraded_from": old.id}), notes


async def _read_amendments(
    archive: WholeArchive, chain: Chain, owner: str, new_id: str
) -> Sequence[Amendment]:
    """An attempt that was cut off may have signed them for the new run already."""
    old, commit = archive.run, await archive.latest()
    written = await chain.commitments(await chain.finalized_block(), {owner, old.owner})
    for hotkey, run in ((owner, new_id), (owner, old.id), (old.owner, old.id)):
        if pin := hotkey in written and Pin.parse(written[hotkey].data, run):
            if not pin.count:
                return ()
            blob = await archive.read(commit, amendments_path(pin.digest), Amendments.LIMIT)
            if digest_of(blob) != pin.digest:
                raise OperatorError("the Hub's amendments are not the chain's; restore the repo")
            return open_signed(Amendments, blob, run).message.entries
    try:
        blob = await archive.read(commit, paths.LAST_AMENDMENTS, Amendments.LIMIT)
    except NotFoundError:
        return ()
    amendments = open_signed(Amendments, blob, old.id).message
    if amendments.hotkey not in (owner, old.owner):
        raise OperatorError(
            f"the run's amendments are signed by {amendments.hotkey}; first take the run over, "
            "with the earlier release's `node amend --take-over-from`"
        )
    return amendments.entries


async def _check_quiet(old: OldRun, clock: Clock, view: ChainView) -> None:
    """A whole round with no seal shows that the old coordinators have stopped."""
    head = view.head
    resumes = (each.from_round for each in old.amendments if each.rollback)
    round = old.round(max([head.round + 1, *resumes]))
    if (round.end - clock.block) * clock.block_seconds <= PATIENCE_SECONDS:
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * PATIENCE_SECONDS):
                while view.head == head and view.block < round.end:
                    await asyncio.sleep(clock.block_seconds)
                    await clock.read()
                    await view.read()
    if view.head != head or view.block < round.end:
        raise OperatorError(
            f"the run's nodes may still be sealing: its head is round {view.head.round}, and no "
            "round has passed without a seal since; stop every coordinator, and run this again "
            f"{clock.when(old.round(max(view.head.round + 1, round.number)).end)}"
        )


async def _publish_head(
    archive: WholeArchive, state: OldState, anchor: Anchor, head: Seal, scratch: Path
) -> str:
    """Bring the repo up to the old run's head, as its coordinators would. Returns the commit."""
    old, hub, parent = archive.run, archive.hub, await archive.latest()
    index, files = await archive.index(parent), dict[str, bytes | Path]()
    with suppress(NotFoundError):  # seals that nobody has kept
        for seal in await state.lineage(anchor, index.round + 1):
            files[round_path(seal.message.round, paths.SEAL)] = seal.blob
    reports = [each for each in state.reports(index.judged) if each.message.round <= head.round]
    files |= {round_path(each.message.round, paths.REPORT): each.blob for each in reports}
    messages, scores = [each.message for each in reports], dict[int, str]()
    if messages:
        log, so_far = training_log.TRAINING_LOG, b""
        with suppress(NotFoundError):
            so_far = await archive.read(parent, log, training_log.LIMIT)
        every = hub_plan(old.spec, state.rule.layout.size).checkpoint_every
        old.note_head(head)
        files[log] = training_log.extend_log(old, every, so_far, messages)
    with suppress(NotFoundError):
        scores = (messages[-1] if messages else await archive.report(parent, index.judged)).scores
    files[CONFIG] = encode_config(
        hub_config(state.config), last_allreduce_block=old.boundary(head.round), scores=scores
    )
    new = Index(
        round=max(index.round, head.round),
        checkpoint=head.round,
        judged=max([index.judged, *(each.round for each in messages)]),
        final=index.final and index.checkpoint == head.round,
    )
    files[paths.INDEX] = new.model_dump_json().encode()
    weights = await asyncio.to_thread(
        write_checkpoint,
        state.config,
        state.rule,
        lambda i: state.piece(head, i),
        scratch / "model",
    )
    await hub.upload(old.repo, weights)
    commit = await hub.commit(old.repo, files | weights, f"Round {head.round}", parent=parent)
    await hub.tag(old.repo, commit, f"{old.spec.name}.{head.round}.0")
    return commit


async def _carry_amendments(
    run: Run, entries: Sequence[Amendment], owner: Hotkey, hub: Hub, chain: Chain
) -> dict[str, bytes]:
    """Sign them for the new run, and name both on the chain. Returns the copies for the repo."""
    run.amendments, pin, copies, me = entries, Pin(repo=run.repo), {}, owner.ss58_address
    if entries:
        signed = sign(Amendments(run=run.id, hotkey=me, entries=tuple(entries)), owner)
        pin = Pin(repo=run.repo, count=len(entries), digest=signed.ref.digest)
        await hub.commit(
            run.repo, {amendments_path(pin.digest): signed.blob}, "Sign the amendments"
        )
        copies = dict.fromkeys((paths.LAST_AMENDMENTS, paths.NEXT_AMENDMENTS), signed.blob)
    written = (await chain.commitments(await chain.finalized_block(), [me])).get(me)
    named = Pin.parse(written.data) if written else None
    # An owner has one commitment, and it may have moved on to a run that needs it more.
    if named.repo == run.repo if named else entries:
        await commit_pin(run, pin, me, chain)
    return copies


async def _check_unmoved(archive: WholeArchive, ours: str) -> None:
    if await archive.index(await archive.latest()) != await archive.index(ours):
        raise OperatorError(
            "a coordinator of the earlier release has just published a round; stop it, and run "
            "this again"
        )


def _describe(run: Run, notes: Sequence[str]) -> str:
    first = run.genesis.message
    rest = "It goes on"
    if run.has_ended:
        rest = "It has ended; `node amend --extend N` reopens it"
    elif run.budget:
        rest += f" for {run.budget - first.turn} more round(s)"
    lines = [f"Upgraded {run.repo}, with the weights of round {first.round}. {rest}.", *notes]
    return "\n  ".join(lines) + "\nStart each node again with this release, by the same command."
