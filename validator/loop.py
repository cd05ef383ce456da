"""The validator's round."""

import asyncio
import logging
import statistics
from collections import Counter
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.tasks import both
from protocol.messages import Quality, Report, Seal, Signed, Verdict, sign
from protocol.peer import Peer
from protocol.run import Round
from protocol.swarm.requests import Kind
from validator.admission import Announcement
from validator.admission.inbox import Inbox
from validator.auditing.round_audit import Findings, RoundAudit
from validator.judging import Observations, judge
from validator.judging.dial_back import DialBack
from validator.judging.peer_checker import PeerChecker, Problems
from validator.measuring.worker import ModelWorker
from validator.publishing.own_repo import OwnPublisher
from validator.publishing.records import Records
from validator.publishing.run_repo import RunPublisher
from validator.sealing.coordinator import Coordinator
from validator.weights.setter import WeightSetter

log = logging.getLogger(__name__)


class Validator:
    def __init__(self, peer: Peer, worker: ModelWorker) -> None:
        if not peer.view.is_validator(peer.me) and peer.me not in peer.run.all_coordinators:
            raise OperatorError(
                f"hotkey {peer.me} is no validator of this run: it must be named in the run spec, "
                f"or hold a permit and more than {peer.run.spec.validator_stake:g} of stake; "
                "add stake, or use --role miner"
            )
        self.peer = peer
        self.records = Records(peer.settings.folder, peer.run.id)
        self.inbox = Inbox(peer)
        self.publisher = RunPublisher(peer, self.records)
        self.coordinator = Coordinator(peer, worker, self.publisher)
        self.weight_setter = WeightSetter(peer, lambda: self.records.history)
        self._own_publisher = OwnPublisher(peer, self.records)
        self._worker = worker
        peer.rpc.on(Kind.DIAL_BACK, DialBack(peer.clients.transport).answer)

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        jobs = (self.publisher.job, self._own_publisher.job, self.weight_setter.job)
        return [job.run() for job in jobs]

    async def start(self) -> None:
        self._own_publisher.job.request()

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
        async with PeerChecker(peer, round) as checker:
            probes, seal = await both(
                self._probe(checker, round, saw_them_close), self._seal(round, announcements)
            )
            if seal is None:
                log.info("round %d was skipped, and changes no score", round.number)
                return
            peer.enter("judge")
            verdicts = await self._judge(checker, round, seal, probes)
        peer.enter("audit")
        findings = await self._inspect(seal, base)
        await self._publish(round, seal, verdicts, findings)
        peer.enter("wait")

    async def finish(self) -> None:
        self.publisher.final = True
        self._mend_global_repo(self.peer.run.round(self.peer.state.head.message.round))
        await self.publisher.job.idle()

    async def close(self) -> None:
        """Everything is saved as it happens."""

    def _mend_global_repo(self, round: Round) -> None:
        """In case the last round's coordinator failed between anchoring and publishing."""
        if round.slot_of(self.peer.me):
            self.publisher.job.request()

    async def _seal(
        self, round: Round, announcements: Mapping[str, Announcement]
    ) -> Signed[Seal] | None:
        turn = self.coordinator.take_turn(round, announcements, self.records.history)
        return (await both(turn, self.peer.follower.follow(round)))[1]

    async def _probe(self, checker: PeerChecker, round: Round, saw_them_close: bool) -> Problems:
        probes = await checker.probe_all()
        if saw_them_close:  # otherwise we could not tell a late manifest from one that we missed
            async with self.peer.clock.until(self.peer.clock.block + self.peer.fetcher.stride):
                await self.inbox.search(round)
        return probes

    async def _judge(
        self, checker: PeerChecker, round: Round, seal: Signed[Seal], probes: Problems
    ) -> list[Verdict]:
        view = self.peer.view
        reducers, followers = await both(checker.reducers(seal), checker.followers(seal, probes))
        seen = Observations(self.inbox.noted(round), probes, reducers, view.validators, followers)
        return judge(view.neurons.values(), seal.message, seen)

    async def _inspect(self, seal: Signed[Seal], base: Signed[Seal]) -> Findings:
        peer, message = self.peer, seal.message
        if message.hotkey == peer.me:
            self.publisher.hold_contributions(message)
        findings = Findings()
        if message.previous and message.previous.digest == base.ref.digest:
            inspection = RoundAudit(peer, self._worker, message, base.message)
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
            version=peer.run.spec.version,
            run=peer.run.id,
            hotkey=peer.me,
            round=round.number,
            seal=seal.ref.digest,
            verdicts=tuple(verdicts),
            audits=tuple(findings.audits),
            shares=self.weight_setter.shares(),
            held_out=held_out,
            train=train,
            grad_norm=_median_grad_norm(self.inbox.noted(round), seal.message),
            disputes=tuple(findings.disputes[:16]),
        )
        records.add(sign(report, peer.clients.hotkey))
        if seal.message.hotkey == peer.me:
            self.publisher.job.request()
        self._own_publisher.job.request()
        self.weight_setter.job.request()
        _log(report, seal.message)

    async def _measure(self, seal: Signed[Seal]) -> tuple[Quality | None, Quality | None]:
        """The loss is only for the record, so the next round does not wait for it."""
        peer, message = self.peer, seal.message
        boundary, problem = peer.run.boundary(message.round + 1), "no time was left"
        if peer.clock.block < boundary or peer.run.is_over(message.round + 1):
            try:
                async with peer.clock.until(peer.run.round(message.round + 1).close - 1):
                    return await asyncio.to_thread(self._worker.measure, message, seal.ref.digest)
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
