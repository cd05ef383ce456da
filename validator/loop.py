"""The validator's round."""

import asyncio
import logging
import statistics
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from protocol.errors import OperatorError, UnavailableError
from protocol.messages import Seal, Signed, sign
from protocol.peer import Peer
from protocol.reports import Quality, Report
from protocol.run import Round
from protocol.swarm.requests import Kind
from protocol.tasks import both
from protocol.verdicts import Verdict
from validator.admission import Announcement
from validator.auditing import Findings, Inspection
from validator.bench import Bench
from validator.coordinator import Coordinator
from validator.dialback import DialBack
from validator.inbox import Inbox
from validator.judging import Observations, judge
from validator.payout import Payout
from validator.publishing import GlobalPublisher, OwnPublisher
from validator.records import Records
from validator.witness import Problems, Witness

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, peer: Peer, bench: Bench) -> None:
        if not peer.watch.is_validator(peer.me) and peer.me not in peer.run.all_coordinators:
            raise OperatorError(
                f"hotkey {peer.me} is no validator of this run: it must be named in the run spec, "
                f"or hold a permit and more than {peer.run.spec.validator_stake:g} of stake; "
                "add stake, or use --role miner"
            )
        self.peer = peer
        self.records = Records(peer.settings.folder, peer.run.id)
        self.inbox = Inbox(peer)
        self.publisher = GlobalPublisher(peer, self.records)
        self.coordinator = Coordinator(peer, bench, self.publisher)
        self.payout = Payout(peer, lambda: self.records.history)
        self._own_publisher = OwnPublisher(peer, self.records)
        self._bench = bench
        peer.messenger.on(Kind.DIAL_BACK, DialBack(peer.ports.transport).answer)

    def chores(self) -> list[Coroutine[Any, Any, None]]:
        errands = (self.publisher.errand, self._own_publisher.errand, self.payout.errand)
        return [errand.run() for errand in errands]

    async def start(self) -> None:
        self._own_publisher.errand.request()

    async def play_round(self, round: Round) -> None:
        peer = self.peer
        peer.journal.phase = "wait"
        await peer.clock.reach(round.boundary)
        peer.enter("manifests")
        await peer.follower.catch_up()
        self._mend_global_repo(round)
        base = peer.state.head
        saw_them_close = peer.clock.block < round.close
        announcements = await self.inbox.note_manifests(round)
        async with Witness(peer, round) as witness:
            probes, seal = await both(
                self._probe(witness, round, saw_them_close), self._seal(round, announcements)
            )
            if seal is None:
                log.info("round %d was skipped, and changes no score", round.number)
                return
            peer.enter("judge")
            verdicts = await self._judge(witness, round, seal, probes)
        peer.enter("audit")
        findings = await self._inspect(seal, base)
        await self._publish(round, seal, verdicts, findings)
        peer.enter("wait")

    async def finish(self) -> None:
        self.publisher.final = True
        self._mend_global_repo(self.peer.run.round(self.peer.state.head.message.round))
        await self.publisher.errand.idle()

    async def close(self) -> None:
        """Everything is saved as it happens."""

    def _mend_global_repo(self, round: Round) -> None:
        """In case the last round's coordinator failed between anchoring and publishing."""
        if round.slot_of(self.peer.me):
            self.publisher.errand.request()

    async def _seal(
        self, round: Round, announcements: Mapping[str, Announcement]
    ) -> Signed[Seal] | None:
        turn = self.coordinator.take_turn(round, announcements, self.records.history)
        return (await both(turn, self.peer.follower.follow(round)))[1]

    async def _probe(self, witness: Witness, round: Round, saw_them_close: bool) -> Problems:
        probes = await witness.probe_all()
        if saw_them_close:  # otherwise we could not tell a late manifest from one that we missed
            async with self.peer.clock.until(self.peer.clock.block + self.peer.fetcher.stride):
                await self.inbox.search(round)
        return probes

    async def _judge(
        self, witness: Witness, round: Round, seal: Signed[Seal], probes: Problems
    ) -> list[Verdict]:
        watch = self.peer.watch
        reducers, followers = await both(witness.reducers(seal), witness.followers(seal, probes))
        seen = Observations(self.inbox.noted(round), probes, reducers, watch.validators, followers)
        return judge(watch.neurons.values(), seal.message, seen)

    async def _inspect(self, seal: Signed[Seal], base: Signed[Seal]) -> Findings:
        peer, message = self.peer, seal.message
        if message.hotkey == peer.me:
            self.publisher.hold_contributions(message)
        findings = Findings()
        if message.previous and message.previous.digest == base.ref.digest:
            inspection = Inspection(peer, self._bench, message, base.message)
            findings = await inspection.run(self.records.history)
        if all_reduce := peer.follower.all_reduces.get((message.round, message.hotkey)):
            findings.disputes += all_reduce.disputes
        if findings.disputes:
            self._own_publisher.add_evidence(seal, findings.evidence)
        return findings

    async def _publish(
        self, round: Round, seal: Signed[Seal], verdicts: Sequence[Verdict], findings: Findings
    ) -> None:
        peer, records = self.peer, self.records
        if round.number <= records.history.round:
            return
        held_out, train = await self._measure(seal)
        records.history = records.history.after(round.number, verdicts, findings.audits)
        report = Report(
            run=peer.run.id,
            hotkey=peer.me,
            round=round.number,
            seal=seal.ref.digest,
            verdicts=tuple(verdicts),
            audits=tuple(findings.audits),
            shares=self.payout.shares(),
            held_out=held_out,
            train=train,
            grad_norm=_median_grad_norm(self.inbox.noted(round), seal.message),
            disputes=tuple(findings.disputes[:16]),
        )
        records.add(sign(report, peer.ports.hotkey))
        if seal.message.hotkey == peer.me:
            self.publisher.errand.request()
        self._own_publisher.errand.request()
        self.payout.errand.request()
        _log(report, seal.message)

    async def _measure(self, seal: Signed[Seal]) -> tuple[Quality | None, Quality | None]:
        """The loss is only for the record, so the next round does not wait for it."""
        peer, message = self.peer, seal.message
        boundary, problem = peer.run.boundary(message.round + 1), "no time was left"
        if peer.clock.block < boundary or peer.run.is_over(message.round + 1):
            try:
                async with peer.clock.until(peer.run.round(message.round + 1).close - 1):
                    return await asyncio.to_thread(self._bench.measure, message, seal.ref.digest)
            except UnavailableError as error:
                problem = str(error)
        log.warning("round %d: could not measure the model: %s", message.round, problem)
        return None, None


def _median_grad_norm(announcements: Mapping[str, Announcement], seal: Seal) -> float | None:
    declared = [
        each.message.grad_norm
        for hotkey, each in announcements.items()
        if hotkey in seal.members and not isinstance(each, str)
    ]
    norms = [norm for norm in declared if norm is not None]
    return statistics.median_low(norms) if norms else None


def _log(report: Report, seal: Seal) -> None:
    counts = Counter(verdict.status for verdict in report.verdicts)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    loss = f", held-out loss {report.held_out.loss:.3f}" if report.held_out else ""
    log.info("round %d applied: %s%s, state %s", seal.round, summary, loss, seal.state_digest[:12])
