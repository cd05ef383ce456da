"""After the seal: fetch what is to be audited, and check one part of the coordinator's sums."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import repeat

from protocol.base.errors import InvalidError, NotFoundError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.signing import digest_of
from protocol.base.tasks import all_of
from protocol.messages import Audit, BlobRef, Checks, Manifest, Member, Seal, Signed, Signer
from protocol.messages.reduction import open_manifest, reduce_part
from protocol.run import Run
from protocol.state.chain_view import ChainView
from protocol.state.clock import Clock
from protocol.state.global_state import GlobalState
from protocol.state.shard_cache import ShardCache
from protocol.swarm.fetching import Fetcher
from protocol.training.evaluator import Evaluator
from protocol.validity import check_manifest
from validator.auditing.mark_test import Auditor
from validator.auditing.receipt_scores import Question, load_midpoint, questions
from validator.auditing.round_receipts import ReceiptRound
from validator.history import History
from validator.history.standing import grade_audits
from validator.measuring.inputs import Base, Claim, Contribution
from validator.measuring.sampling import chance
from validator.measuring.worker import ModelWorker

log = logging.getLogger(__name__)

_PASSES = 2


@dataclass
class Findings:
    audits: list[Audit] = field(default_factory=list)
    checks: Checks | None = None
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
        claims = {member.hotkey: member.tokens for member in members.values()}
        spec, findings = self._run.spec, self._findings
        anchored = self._view.written.get(seal.hotkey)
        block = max(anchored.block if anchored else 0, seal.block)
        receipts = self._receipts(members, block) if spec.has_receipts else None
        async with self._clock.until(self._deadline()):
            entropy = await audit_entropy(seal, block, self._clock)
            if receipts:
                await receipts.run(sorted(members, key=lambda key: chance("turn", entropy, key)))
            if seal.hotkey != self._signer.address:
                await self._check_sums(
                    int(self._signer.secret(f"sums {entropy}"), 16) % len(seal.reduced)
                )
            for hotkey in self._auditor.draw(seal.round, list(members), history, entropy):
                await self._audit(members[hotkey], entropy)
        findings.audits = grade_audits(
            history, findings.audits, claims, spec.incentives.doubt_limit
        )
        findings.checks = Checks(
            block=block,
            receipts=tuple(receipts.checks() if receipts else ()),
            missed_audits=min(spec.incentives.audits, len(members)) - len(findings.audits),
        )
        _log_missed(seal.round, findings.checks)
        return findings

    def _deadline(self) -> int:
        """Receipts are pay, so they may take until the next round's manifests are half in."""
        now, following = self._clock.block, self._run.round(self._seal.round + 1)
        if self._run.spec.has_receipts:
            return (following.boundary + following.close) // 2
        return min(now + self._deadlines.collect, following.boundary)

    def _receipts(self, members: Mapping[str, Member], block: int) -> ReceiptRound:
        run = self._run

        def patience() -> AbstractAsyncContextManager[object]:
            return self._clock.until((self._clock.block + self._deadline() + 1) // 2)

        async def ask(hotkey: str, count: int) -> list[Question]:
            manifest = await self._manifest(members[hotkey])
            # A seal's members are taken on trust by those who lack their manifests.
            check_manifest(
                run, self._state.rule, run.round(manifest.round), self._base, hotkey, manifest
            )
            assert manifest.receipts
            await self._fetch(hotkey, manifest.receipts)
            committed = await self._store.read(manifest.receipts.digest)
            claims = await claims_of(manifest, self._clock)
            entropy = await audit_entropy(self._seal, block, self._clock)
            return questions(self._shards.corpus, hotkey, claims, committed, entropy, count)

        async def on_model(work: Callable[[Evaluator], None]) -> None:
            def loaded(evaluator: Evaluator) -> None:
                for index, pieces in enumerate(
                    zip(self._base.pieces, self._seal.pieces, strict=True)
                ):
                    load_midpoint(self._state.rule, evaluator, index, *map(self._store.get, pieces))
                work(evaluator)

            await self._worker.with_model(loaded)

        claims = {hotkey: member.tokens for hotkey, member in members.items()}
        return ReceiptRound(
            run.spec.incentives,
            claims,
            ask,
            self._shards.rows,
            on_model,
            patience,
            is_first_round=not self._base.round,
        )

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
            claims = await claims_of(manifest, self._clock)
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


async def audit_entropy(seal: Seal, block: int, clock: Clock) -> str:
    """From the block that took the anchor: not even the coordinator knew it when it signed.

    So all validators put the same questions, each to its own model, and their weights agree.
    """
    return digest_of(f"audit {await clock.hash_of(block)} {seal.state_digest}".encode())


async def claims_of(manifest: Manifest, clock: Clock) -> list[Claim]:
    claims = zip(
        manifest.block_list, manifest.page_counts, manifest.rows or repeat(()), strict=False
    )
    return [Claim(block, await clock.hash_of(block), pages, rows) for block, pages, rows in claims]


def _log_missed(round: int, checks: Checks) -> None:
    unchecked = [each for each in checks.receipts if not each.rows]
    if checks.missed:
        log.warning(
            "round %d: left undone: %d mark test(s), and the receipts of %d member(s)%s; if this "
            "goes on, the validator needs a faster card or link",
            *(round, checks.missed_audits, len(unchecked)),
            f" (of the first, {unchecked[0].reason})" if unchecked else "",
        )


def _as_member(manifest: Signed[Manifest]) -> Member:
    claim = manifest.message
    return Member(hotkey=claim.hotkey, manifest=manifest.ref, tokens=claim.tokens, weight=1, clip=1)
