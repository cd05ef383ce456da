"""After the seal: fetch what is to be audited, and check one part of the coordinator's sums."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.signing import digest_of
from protocol.base.tasks import all_of
from protocol.messages import Audit, BlobRef, Manifest, Member, Seal, Signed, Signer
from protocol.messages.reduction import open_manifest, reduce_part
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.state.shard_cache import ShardCache
from protocol.swarm.fetching import Fetcher
from validator.auditing.mark_test import Auditor
from validator.history import History
from validator.history.standing import grade_audits
from validator.measuring.inputs import Base, Claim, Contribution
from validator.measuring.worker import ModelWorker

log = logging.getLogger(__name__)

_PASSES = 2


@dataclass
class Findings:
    audits: list[Audit] = field(default_factory=list)
    disputes: list[str] = field(default_factory=list)
    evidence: list[str] = field(default_factory=list)
    """Digests of the signed blobs from which anyone can see that a dispute is right."""


class RoundAudit:
    """One sealed round's. What cannot be fetched in time is no evidence against anyone."""

    def __init__(
        self,
        run: Run,
        signer: Signer,
        state: GlobalState,
        clock: Clock,
        view: ChainView,
        fetcher: Fetcher,
        worker: ModelWorker,
        auditor: Auditor,
        shards: ShardCache,
        seal: Seal,
        base: Seal,
    ) -> None:
        self._run = run
        self._signer = signer
        self._state = state
        self._clock = clock
        self._view = view
        self._fetcher = fetcher
        self._deadlines = run.spec.deadlines
        self._store = state.store
        self._worker = worker
        self._auditor = auditor
        self._shards = shards
        self._seal = seal
        self._base = base
        self._findings = Findings()

    async def run(self, history: History, upheld: Iterable[Signed[Manifest]] = ()) -> Findings:
        """`upheld` are those that we pay although the seal leaves them out."""
        seal = self._seal
        members = {member.hotkey: member for member in (*seal.roster, *map(_as_member, upheld))}
        budget = self._clock.block + self._deadlines.collect
        async with self._clock.until(min(budget, self._run.boundary(seal.round + 1))):
            entropy = await self._entropy()
            if seal.hotkey != self._signer.address:
                await self._check_sums(
                    int(self._signer.secret(f"sums {entropy}"), 16) % len(seal.reduced)
                )
            for hotkey in self._auditor.draw(seal.round, list(members), history, entropy):
                await self._audit(members[hotkey], entropy)
        claims = {member.hotkey: member.tokens for member in members.values()}
        self._findings.audits = grade_audits(history, self._findings.audits, claims)
        return self._findings

    async def _entropy(self) -> str:
        """From the block that took the anchor: not even the coordinator knew it when it signed.

        So all validators put the same questions, each to its own model, and their weights agree.
        """
        seal = self._seal
        anchored = self._view.written.get(seal.hotkey)
        block_hash = await self._clock.hash_of(max(anchored.block if anchored else 0, seal.block))
        return digest_of(f"audit {block_hash} {seal.state_digest}".encode())

    async def _check_sums(self, index: int) -> None:
        seal = self._seal
        manifests: Sequence[Manifest] = ()
        try:
            manifests = await all_of(*map(self._manifest, seal.roster))
            await all_of(*(self._fetch(each.hotkey, each.parts[index]) for each in manifests))
            await asyncio.to_thread(
                reduce_part, self._state.rule, seal, manifests, index, self._store.get
            )
        except (NotFoundError, OSError) as error:
            log.debug("round %d: could not check part %d: %s", seal.round, index, error)
        except InvalidError as error:
            log.error("round %d: THE SEAL BY %s IS WRONG: %s", seal.round, seal.hotkey, error)
            self._findings.disputes.append(as_reason(error))
            self._findings.evidence += [member.manifest.digest for member in seal.roster]
            self._findings.evidence += [each.parts[index].digest for each in manifests]

    async def _audit(self, member: Member, entropy: str) -> None:
        try:
            manifest = await self._manifest(member)
            await all_of(*(self._fetch(member.hotkey, ref) for ref in manifest.parts))
            claims = [
                Claim(block, await self._clock.hash_of(block), pages)
                for block, pages in zip(manifest.block_list, manifest.page_counts, strict=False)
            ]
            base, contribution = (
                Base.of(self._base, self._store),
                Contribution.of(manifest, self._store),
            )
            # Fetched first, so that a slow Hub never keeps the model from the next screening.
            rows = None
            if any(claim.pages for claim in claims):
                places = self._auditor.places(manifest.round, member.hotkey, claims, entropy)
                rows = await self._shards.rows(places)
            audit = await self._worker.run(
                self._auditor.measure, manifest.round, base, contribution, claims, entropy, rows
            )
        except (UnavailableError, InvalidError, OSError) as error:
            log.warning("round %d: could not audit %s: %s", self._seal.round, member.hotkey, error)
        else:
            self._findings.audits.append(audit)

    async def _manifest(self, member: Member) -> Manifest:
        await self._fetch(member.hotkey, member.manifest)
        blob = await self._store.read(member.manifest.digest)
        return open_manifest(self._state.rule, self._seal, member, blob)

    async def _fetch(self, owner: str, ref: BlobRef) -> None:
        """The coordinator holds it too, so a miner cannot dodge its audit by keeping silent."""
        if not await self._fetcher.find(ref, [owner, self._seal.hotkey], _PASSES):
            raise NotFoundError("neither its miner nor the coordinator served it")


def _as_member(manifest: Signed[Manifest]) -> Member:
    claim = manifest.message
    return Member(hotkey=claim.hotkey, manifest=manifest.ref, tokens=claim.tokens, weight=1, clip=1)
