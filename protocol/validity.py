"""Whether a manifest is in order, and whether a seal is valid: pure functions of signed messages.

Miners, validators and `node verify` all decide by these. What a seal says of its records needs
those too, and is checked in `protocol.sync.seals`.
"""

from collections.abc import Mapping

from protocol.base.errors import InvalidError
from protocol.base.reasons import Code
from protocol.dealing import is_dealt, next_table, rows_read
from protocol.messages import Manifest, Member, Seal, open_signed
from protocol.messages.trace import TRACE_LIMIT
from protocol.run import Round, Run


def check_manifest(run: Run, round: Round, base: Seal, hotkey: str, manifest: Manifest) -> None:
    if (manifest.hotkey, manifest.round) != (hotkey, round.number):
        raise InvalidError("the manifest is another hotkey's, or another round's")
    if manifest.base != base.state_digest:
        raise InvalidError(
            f"it trained from state {manifest.base[:12]}, but the head is round {base.round}'s "
            f"{base.state_digest[:12]}",
            Code.STALE_BASE,
        )
    blocks, counts = manifest.block_list, manifest.page_counts
    if len(blocks) != len(counts) or len(set(blocks)) != len(blocks) or 0 in counts:
        raise InvalidError("block_list and page_counts must pair distinct blocks with their pages")
    first = run.boundary(base.round)
    if not all(first <= block <= round.close for block in blocks):
        raise InvalidError(f"block_list may name only blocks from {first} to {round.close}")
    if (manifest.inner_step, manifest.tokens) != (
        sum(counts),
        sum(counts) * run.spec.inner.page_tokens,
    ):
        raise InvalidError("inner_step and tokens do not add up to its page_counts")
    # A round that was skipped spent none of the budget, so it brings no more steps.
    if (limit := run.spec.max_steps_per_round) and manifest.inner_step > limit:
        raise InvalidError(
            f"the manifest claims {manifest.inner_step:,} steps, and max_steps_per_round allows "
            f"{limit:,}"
        )
    if (manifest.trace is not None) != run.spec.is_replayed:
        raise InvalidError("the manifest must name a trace exactly if the run replays its miners")
    if manifest.trace and manifest.trace.length > TRACE_LIMIT:
        raise InvalidError(f"the manifest names a trace of over {TRACE_LIMIT:,} bytes")
    _check_rows(run, base, manifest)


def _check_rows(run: Run, base: Seal, manifest: Manifest) -> None:
    blocks, uid, rows = manifest.block_list, manifest.uid, manifest.rows
    if not run.spec.data.rows:
        if manifest.model_fields_set & {"uid", "rows"}:
            raise InvalidError("the manifest names rows, and this run deals none")
        return
    if uid is None or rows is None or len(rows) != len(blocks):
        raise InvalidError("the manifest must name its UID, and the rows of each block")
    read = (pages * run.spec.inner.batch_size for pages in manifest.page_counts)
    claims = dict(zip(blocks, zip(read, rows, strict=True), strict=True))
    if not is_dealt(run, base, manifest.round, uid, claims):
        raise InvalidError(f"the manifest's rows are not the next ones of UID {uid}'s hand")


def check_seal(run: Run, base: Seal | None, seal: Seal, manifests: Mapping[str, bytes]) -> None:
    """Raises `InvalidError` unless `seal` may follow `base`.

    `manifests` are by hotkey. A member whose manifest is not among them is taken on trust,
    as all are if the base could not be had.
    """
    _check_slot(run, seal)
    _check_lists(seal)
    for member in seal.roster:
        if base and (blob := manifests.get(member.hotkey)):
            _check_member(run, base, seal, member, blob)
    if base and seal.turn != base.turn + 1:
        raise InvalidError(f"it counts {seal.turn} sealed rounds, after {base.turn}")
    if base and seal.tokens != run.tokens_after(base, seal.roster):
        raise InvalidError("its count of tokens does not follow from the last seal and its roster")
    _check_table(run, base, seal)


def _check_table(run: Run, base: Seal | None, seal: Seal) -> None:
    uids = {member.uid for member in seal.roster} - {None}
    if len(uids) != (len(seal.roster) if run.spec.data.rows else 0):
        raise InvalidError("its members' UIDs do not fit the way in which the run deals rows")
    if base is None:
        return
    if (seal.last_table, seal.table) != (
        base.table,
        next_table(run, base, seal.round, seal.roster),
    ):
        raise InvalidError("its table of hands does not follow from the last seal and its roster")


def _check_slot(run: Run, seal: Seal) -> None:
    slot = run.round(seal.round).slot_of(seal.hotkey)
    if slot is None:
        raise InvalidError(f"{seal.hotkey} may not seal round {seal.round}")
    if not slot.start <= seal.block <= slot.end:
        raise InvalidError(
            f"it is dated block {seal.block}, and its slot is blocks {slot.start} to {slot.end}"
        )


def _check_lists(seal: Seal) -> None:
    named = [*seal.members, *(each.hotkey for each in seal.rejections), *seal.unseated]
    if len(set(named)) != len(named):
        raise InvalidError("it gives a miner two outcomes")


def _check_member(run: Run, base: Seal, seal: Seal, member: Member, blob: bytes) -> None:
    try:
        manifest = open_signed(Manifest, blob, run.id).message
        check_manifest(run, run.round(seal.round), base, member.hotkey, manifest)
    except InvalidError as error:
        raise InvalidError(f"{member.hotkey} is on the roster, but {error}") from None
    if manifest.tokens != member.tokens:
        raise InvalidError(
            f"{member.hotkey} claimed {manifest.tokens:,} tokens, and the seal says "
            f"{member.tokens:,}"
        )
    if (manifest.uid, rows_read(manifest)) != (member.uid, member.rows):
        raise InvalidError(f"the seal gives {member.hotkey} other rows than its manifest does")
