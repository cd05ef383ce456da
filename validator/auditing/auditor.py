"""From a round's manifests to what they earned, and to the replays that are drawn of them.

`SumChecker` samples parts in secret, and so holds some of what every member sent. Once the members
have signed their traces too, we draw who is replayed, by `Vesting.chance`, and which of its sampled
parts, in proportion to the steps that each is paid for. `Replays` does the rest, beside the rounds.
"""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from protocol.base.errors import InvalidError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.tasks import all_of
from protocol.messages import (
    Audit,
    BlobRef,
    Manifest,
    Member,
    Seal,
    Signed,
    Verdict,
    mark_of,
    open_signed,
)
from protocol.messages import parts as wire
from protocol.messages.trace import TRACE_LIMIT
from protocol.peer import Peer
from protocol.run import Round
from protocol.sync.log import Entry
from protocol.training.linear_step import BURN_IN
from protocol.update.layout import Span
from validator.auditing.accusations import Accusations
from validator.auditing.claims import Claim, Settled, Terms
from validator.auditing.past import Chain, Past
from validator.auditing.path import Path, Send, open_trace
from validator.auditing.replay import QUICK_BURN_IN, Case
from validator.auditing.replays import STRIKES, Drawn, Replays
from validator.auditing.sums import Sample
from validator.history import History
from validator.history.accounts import earnings
from validator.history.vesting import NEWCOMER_DRAWS, Vesting
from validator.measuring.sampling import chance

log = logging.getLogger(__name__)

Manifests = Mapping[str, Signed[Manifest]]


class _Kept(NamedTuple):
    """A sample, whose inputs are in the blob store."""

    record: int
    part: int
    span: Span
    chance: float
    inputs: dict[str, str]


class Auditor:
    def __init__(self, peer: Peer, replays: Replays, history: Callable[[], History]) -> None:
        self.replays = replays
        self.past = Past(peer.log, peer.store, len(peer.rule.layout.fragments))
        self.accusations = Accusations(peer, self.past, replays)
        self._peer, self._history = peer, history
        self._vesting = Vesting.of(peer.run.spec)
        self._secret = peer.signer.secret(f"replays {peer.clock.block}")
        self._samples: dict[str, _Kept] = {}
        """By plan."""
        self._settled: dict[str, Settled] = {}
        self._claims: dict[str, tuple[Signed[Manifest], Claim]] = {}
        self._untraced: dict[str, float] = {}
        self._traced: set[str] = set()
        self._spare_steps = 0.0
        self._boundary = self._last_boundary = (0, 0)
        """The records' number and steps at this round's boundary, and at the last sealed one's."""
        self._sampled_from = 0
        """Records up to this number can no longer be drawn, and so are no longer paid for."""
        self._undone_at, self._era = -math.inf, peer.log.era

    async def run(self) -> None:
        await all_of(self.past.run(), self.replays.run(), self.accusations.run())

    def keep(self, sample: Sample) -> None:
        store, plan = self._peer.store, sample.sync.plan.id
        if not self._peer.run.spec.is_replayed or not self._peer.log.base:
            return
        try:
            inputs = {hotkey: store.put(each.blob) for hotkey, each in sample.inputs.items()}
        except OSError:  # a full disk is reported where it matters
            return
        store.hold(("sample", plan), inputs.values())
        number, span = self._peer.log.tip.number, sample.sync.parts[sample.part].span
        self._samples[plan] = _Kept(number, sample.part, span, sample.chance, inputs)

    def note_boundary(self) -> None:
        log = self._peer.log
        if log.base:
            self._boundary = log.tip.number, log.tip.steps
        if log.era != self._era:  # records are numbered anew from the round rolled back to
            self._era, self._settled, self._undone_at = log.era, {}, -math.inf
            self._last_boundary, self._sampled_from = (0, log.start.steps if log.base else 0), 0

    async def settle(
        self, seal: Signed[Seal], base: Seal, verdicts: Sequence[Verdict], manifests: Manifests
    ) -> list[Verdict]:
        """The verdicts of a sealed round, with what each claim has earned."""
        peer, self._claims = self._peer, {}
        if not peer.run.spec.is_replayed or not peer.log.base:
            return list(verdicts)
        chain, entries = self.past.chain(peer.log.tip.digest), peer.log.entries_of(seal)
        if chain is None or not entries or mark_of(seal).digest not in chain.places:
            return list(verdicts)
        terms = self._terms(chain, base, seal.message.round)
        paid = {each.hotkey for each in verdicts if each.tokens}
        claimed = await self._manifests(seal.message, paid, manifests)
        traces = await self._traces(claimed)
        if not traces and len(paid) > 1:  # the fault is likelier ours than all of theirs
            return list(verdicts)
        found = await all_of(
            *(self._read(terms, chain, claimed[key], blob) for key, blob in traces.items())
        )
        read = dict(zip(traces, found, strict=True))
        self._claims = {key: (claimed[key], e) for key, e in read.items() if isinstance(e, Claim)}
        self._settled |= {key: claim.settled for key, (_, claim) in self._claims.items()}
        if terms.is_complete:
            self._note_untraced(seal.message.round, entries, read)
        return [_earning(each, read.get(each.hotkey), terms) for each in verdicts]

    @property
    def lumps(self) -> dict[str, float]:
        """After `settle`: the share of each one's earnings that our samples may miss at once."""
        missed = 1 - min((each.chance for each in self._samples.values()), default=1)
        return {hotkey: missed * claim.lump for hotkey, (_, claim) in self._claims.items()}

    def draw(self, round: int, verdicts: Sequence[Verdict]) -> None:
        """After `settle`, once the history has that round."""
        history, claims, self._claims = self._history(), self._claims, {}
        spec, share = self._peer.run.spec, self._peer.run.spec.incentives.replay_share
        sampled = self._sampled([claim for _, claim in claims.values()])
        self._spare_steps += (share or 0) * sum(e.tokens for e in verdicts) / spec.inner.page_tokens
        for verdict in sorted(verdicts, key=lambda each: chance(self._secret, round, each.hotkey)):
            account, hotkey = history.account_of(verdict), verdict.hotkey
            if not account or account.barred or not verdict.tokens or not self._vesting.patience:
                continue
            waits, earned = round in account.waiting, earnings(spec, verdict)
            if share is not None and self._spare_steps < QUICK_BURN_IN and not waits:
                continue
            odds = self._vesting.chance(earned, max(account.unvested - earned, 0))
            seen = sampled.get(hotkey, 1.0)
            if waits and not seen:
                reason = "it sent so rarely that none of its parts was sampled"
                self.replays.conclude(
                    Audit(
                        hotkey=hotkey,
                        passed=True,
                        lapsed=True,
                        reason=reason,
                        round=round,
                        credit=0,
                    )
                )
            elif waits or chance(self._secret, "miner", round, hotkey) < odds * seen:
                claim = claims.get(hotkey)
                traced = claim[1].tokens / (verdict.earned or verdict.tokens) if claim else 0.0
                covers = min(NEWCOMER_DRAWS * seen * traced, 1.0)
                self._draw(round, hotkey, claim, covers, waits=waits)
        self._forget()

    async def search(self, round: Round, base: Seal, manifests: Manifests) -> None:
        """If the round's records were undone, as for harm, everybody in them is replayed."""
        peer = self._peer
        if (
            not peer.run.spec.is_replayed
            or not peer.log.base
            or not (undone := self.past.take_undone())
        ):
            return
        self._undone_at = peer.log.start.steps
        read: dict[str, Claim | InvalidError] = {}
        for hotkey, blob in (await self._traces(manifests)).items():
            try:
                chain = self.past.chain((await asyncio.to_thread(open_trace, blob)).tip)
            except InvalidError:
                continue
            if chain:
                terms = replace(self._terms(chain, base, round.number), is_complete=False)
                read[hotkey] = claim = await self._read(terms, chain, manifests[hotkey], blob)
                if isinstance(claim, Claim):
                    self._draw(round.number, hotkey, (manifests[hotkey], claim), 0.0)
        self._note_untraced(round.number, undone, read)

    def _terms(self, chain: Chain, base: Seal, round: int) -> Terms:
        layout, (number, steps) = self._peer.rule.layout, self._last_boundary
        longest = Terms.longest_send(chain, max(number - chain.marks[0].number, 0))
        # After an undo, miners step on under factors of the abandoned branch for a moment.
        is_calm = steps >= self._undone_at + 2 * BURN_IN * len(layout.fragments)
        is_complete = is_calm and self.past.horizon(chain, steps) is not None
        return Terms(self._peer.run, layout, base, round, longest, is_complete)

    async def _manifests(self, seal: Seal, paid: set[str], noted: Manifests) -> Manifests:
        """A miner may have shown us another manifest than the sealed one, or none."""
        peer, found = self._peer, {key: noted[key] for key in paid - seal.members if key in noted}

        async def find(member: Member) -> None:
            ours = noted.get(member.hotkey)
            if ours and ours.ref == member.manifest:
                found[member.hotkey] = ours
            elif await peer.fetcher.find(member.manifest, [seal.hotkey, member.hotkey], 1):
                with suppress(UnavailableError, InvalidError):
                    blob = peer.store.get(member.manifest.digest)
                    if (
                        e := open_signed(Manifest, blob, peer.run.id)
                    ).message.hotkey == member.hotkey:
                        found[member.hotkey] = e

        await all_of(*map(find, seal.roster))
        return dict(sorted(found.items()))

    async def _traces(self, manifests: Manifests) -> dict[str, bytes]:
        peer, found = self._peer, {}
        others = [each for each in peer.view.validators if each != peer.me][:2]

        async def find(hotkey: str, ref: BlobRef | None) -> None:
            if ref and ref.length <= TRACE_LIMIT:
                with peer.store.holding([ref.digest]), suppress(UnavailableError, OSError):
                    if await peer.fetcher.find(ref, [hotkey, *others], 2):
                        found[hotkey] = await peer.store.read(ref.digest)

        async with peer.clock.until(peer.clock.block + peer.run.spec.deadlines.reduce):
            await all_of(*(find(key, each.message.trace) for key, each in manifests.items()))
        peer.store.hold(
            "traces", (e.message.trace.digest for e in manifests.values() if e.message.trace)
        )
        return dict(sorted(found.items()))

    async def _read(
        self, terms: Terms, chain: Chain, manifest: Signed[Manifest], blob: bytes
    ) -> Claim | InvalidError:
        hotkey = manifest.message.hotkey
        before = self._settled.get(hotkey, Settled())
        before = replace(before, record=max(before.record, self._sampled_from))

        def read() -> Claim:
            path = Path(hotkey, open_trace(blob).events, chain, terms.layout)
            return Claim(terms, manifest.message, path, before)

        try:
            return await asyncio.to_thread(read)
        except InvalidError as error:
            return error

    def _sampled(self, claims: Sequence[Claim]) -> dict[str, float]:
        """How much of each one's work lies in our samples, where 1 is usual. Its chance of a replay
        follows that, so a step cannot be hidden in a few long sends that no sample may hit."""
        claims = [each for each in claims if each.tokens and each.terms.is_complete]
        held = [sum(steps for steps, _, _ in self._held(claim)) for claim in claims]
        if not any(held):
            return {}
        usual = sum(held) / sum(claim.tokens for claim in claims)
        return {
            e.path.hotkey: steps / e.tokens / usual for e, steps in zip(claims, held, strict=True)
        }

    def _held(self, claim: Claim) -> Iterator[tuple[float, Send, _Kept]]:
        """Its sends of which we hold a part, each with the steps that it stands for."""
        for send in claim.sends:
            done = claim.path.chain.entry(send.place).record.message.done
            kept = self._samples.get(done.id) if done else None
            if kept and claim.path.hotkey in kept.inputs and (n := claim.steps_in(send, kept.span)):
                yield n / kept.chance, send, kept

    def _draw(
        self,
        round: int,
        hotkey: str,
        claimed: tuple[Signed[Manifest], Claim] | None,
        covers: float,
        waits: bool = False,
    ) -> None:
        is_rationed = self._peer.run.spec.incentives.replay_share is not None
        needed = NEWCOMER_DRAWS if waits and not is_rationed else 1
        try:
            lots = [self._cases(claimed[1], round, n) for n in range(needed + 1)] if claimed else []
        except UnavailableError:
            lots = []
        if claimed and lots and lots[0]:
            turn, is_complete = (
                chance(self._secret, "turn", round, hotkey),
                claimed[1].terms.is_complete,
            )
            drawn = Drawn(round, claimed[0], lots, covers, needed, waits, turn, is_complete)
            self.replays.add(drawn)
            self._spare_steps -= drawn.steps
        else:
            problem = "we hold no sample of its work that we can replay"
            self.replays.lapse(hotkey, round, problem, waits=waits)

    def _cases(self, claim: Claim, *lot: int) -> Sequence[Case]:
        """One sampled part, by a chance in proportion to its steps. And since a shortcut may leave
        some tensors right, the others that its replay gives for nothing, or for half as much again.
        """
        path = claim.path

        def wait(held: tuple[float, Send, _Kept]) -> float:  # the shortest wins
            return (
                -math.log(chance(self._secret, "part", *lot, path.hotkey, held[1].place)) / held[0]
            )

        held = sorted(self._held(claim), key=wait)
        scripts = [
            e for _, send, kept in held if (e := path.script(send, kept.span, QUICK_BURN_IN))
        ]
        cases = []
        for (_, send, kept), script in zip(held, scripts, strict=True):
            end, drawn = path.moments[script.end], path.moments[scripts[0].end]
            is_on_the_way = script.start >= scripts[0].start and end.floor == drawn.floor
            if is_on_the_way and end.at - drawn.at <= QUICK_BURN_IN // 2:
                sent = wire.read_contribution(self._peer.store.get(kept.inputs[path.hotkey]))
                cases.append(Case(path, send, kept.part, kept.span, sent))
        return cases

    def _note_untraced(
        self, round: int, entries: Iterable[Entry], read: Mapping[str, Claim | InvalidError]
    ) -> None:
        """Work that no trace accounts for is unpaid, but it is merged and could be poison."""
        merged = Counter(hotkey for entry in entries for hotkey in entry.members())
        traced = {key: each.paid_sends for key, each in read.items() if isinstance(each, Claim)}
        lacking = [key for key, count in merged.items() if 2 * traced.get(key, 0) < count]
        if len(lacking) == len(merged):  # as when nobody can fetch the factors' rows
            return
        # The first sends after a round with no trace still hold that round's steps.
        returned, self._traced = traced.keys() - self._traced, set(traced)
        # A round counts by how much of it the miner took part in, or one crash would count twice.
        usual = median(merged.values())
        self._untraced = {
            key: self._untraced.get(key, 0) + (key not in returned) * min(merged[key] / usual, 1)
            for key in lacking
        }
        for hotkey in [key for key in lacking if self._untraced[key] > STRIKES - 0.5]:
            del self._untraced[hotkey]
            reason = f"for {STRIKES} rounds, most of what it sent was in no valid trace"
            self.replays.conclude(Audit(hotkey=hotkey, passed=False, reason=reason, round=round))

    def _forget(self) -> None:
        peer, steps = self._peer, self._boundary[1]
        self._sampled_from, self._last_boundary = self._last_boundary[0], self._boundary
        for plan in [
            key for key, kept in self._samples.items() if kept.record <= self._sampled_from
        ]:
            del self._samples[plan]
            peer.store.release(("sample", plan))
        self._settled = {key: e for key, e in self._settled.items() if key in peer.view.neurons}
        if (
            self._vesting.patience
            and peer.log.base
            and (chain := self.past.chain(peer.log.tip.digest))
        ):
            self.past.forget(chain, steps)


def _earning(verdict: Verdict, claim: Claim | InvalidError | None, terms: Terms) -> Verdict:
    if not verdict.tokens:
        return verdict
    if isinstance(claim, Claim):
        earned = claim.tokens if terms.is_complete else verdict.tokens
        return verdict.model_copy(update={"earned": earned})
    reason = as_reason(f"{verdict.reason}; it earns nothing, as {claim or 'it served no trace'}")
    return verdict.model_copy(update={"earned": 0, "reason": reason})
