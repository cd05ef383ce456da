"""The validator's round."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from protocol.base.errors import OperatorError, UnavailableError
from protocol.base.schema import as_reason
from protocol.base.tasks import both
from protocol.messages import Quality, Report, Seal, Signed, Verdict
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.training.evaluator import Evaluator
from validator.admission import Announcement
from validator.auditing.round_audit import Findings
from validator.judging import Observations, judge
from validator.judging.peer_checker import PeerChecker, Problems
from validator.publishing.records import Judged
from validator.sealing.builder import Manifests
from validator.sealing.coordinator import Coordinator
from validator.wiring import Steps

log = logging.getLogger(__name__)


class Validator:
    def __init__(
        self,
        peer: Peer,
        evaluator: Evaluator,
        shards: ShardCache,
        coordinator: Callable[..., Coordinator] = Coordinator,
    ) -> None:
        if not peer.view.is_validator(peer.me) and peer.me not in peer.run.all_coordinators:
            raise OperatorError(
                f"hotkey {peer.me} is no validator of this run: it must be named in the run spec, "
                f"or hold a permit and more than {peer.run.spec.validator_stake:g} of stake; "
                "add stake, or use --role miner"
            )
        self.peer = peer
        self.steps = Steps(peer, evaluator, shards, coordinator)
        self.steps.answer_requests(peer)
        self.records = self.steps.records

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        steps = self.steps
        jobs = (steps.own_publisher.job, steps.weight_setter, steps.pins.job)
        return [*steps.publisher.background_tasks(), *(job.run() for job in jobs)]

    async def start(self) -> None:
        self._make_up()
        self.steps.own_publisher.job.request()

    async def play_round(self, round: Round) -> None:
        peer = self.peer
        peer.journal.show("wait")
        self.steps.pins.job.request()
        await both(self._look_ahead(round), peer.clock.reach(round.boundary))
        peer.journal.enter("manifests")
        await peer.follower.catch_up()
        self._make_up(before=round.number)
        self._mend_run_repo(round)
        self.records.note_swaps(peer.view.neurons.values())
        base = peer.state.head
        async with self.steps.checker_for(round) as checker:
            probes, seal = await both(self._observe(checker, round), self._agree(round, base))
            if seal is None:
                cause = (
                    "no seal was anchored"
                    if self.steps.inbox.noted(round)
                    else "no manifest reached us"
                )
                log.info("round %d was skipped, and changes no score: %s", round.number, cause)
                if peer.run.is_void(round.number):  # the repo may hold void weights
                    self._mend_run_repo(round)
                return
            peer.journal.enter("judge")
            upheld, verdicts = await self._judge(checker, round, seal, base, probes)
        grad_norm = _median_grad_norm(self.steps.inbox.noted(round), seal.message)
        judged = Judged(
            round=round.number, seal=seal.ref.digest, verdicts=tuple(verdicts), grad_norm=grad_norm
        )
        self.records.save_verdicts(judged)
        peer.journal.enter("audit")
        findings = await self._audit(seal, base, upheld)
        if round.number > self.records.history.round:
            _log(self._report(judged, findings, await self._measure(seal)), seal.message)
            if seal.message.hotkey == peer.me:
                self.steps.publisher.request()
        peer.journal.enter("wait")

    async def finish(self) -> None:
        self._make_up()
        await self.steps.publisher.finish()

    async def close(self) -> None:
        """Everything is saved as it happens."""

    async def _look_ahead(self, round: Round) -> None:
        """Use the wait. Whatever fails of a seal's preparation is tried again in our slot."""
        peer = self.peer
        async with peer.clock.until(round.boundary):
            await self._measure_start()
        is_first = round.slots[0].hotkey == peer.me and peer.state.is_at(peer.view.head)
        if is_first and peer.clock.block < round.boundary:
            with suppress(UnavailableError):
                await self.steps.builder.prepare(round)

    def _make_up(self, before: float = math.inf) -> None:
        """Report a round in which we were cut off: from its saved verdicts or, if we had only
        anchored it, from our seal alone."""
        peer, seal = self.peer, self.peer.state.head
        if judged := self.records.unreported():
            self._report(judged, Findings(), (None, None))
        number, neurons = seal.message.round, peer.view.neurons
        if seal.message.hotkey == peer.me and self.records.history.round < number < before:
            verdicts = tuple(judge(neurons.values(), seal.message, Observations.missed(neurons)))
            judged = Judged(round=number, seal=seal.ref.digest, verdicts=verdicts, grad_norm=None)
            _log(self._report(judged, Findings(), (None, None)), seal.message)
            self.steps.publisher.request()

    async def _measure_start(self) -> None:
        """The loss before any training, against which a run's progress is read."""
        peer, records = self.peer, self.records
        if peer.state.head.message.round == 0 and records.first_quality is None:
            await self.steps.pins.job.idle()
            held_out, _ = await self._measure(peer.state.head)
            if held_out:
                log.info("round 0: held-out loss %.3f", held_out.loss)
                records.note_first_quality(held_out)

    def _mend_run_repo(self, round: Round) -> None:
        """In case the last round's coordinator failed between anchoring and publishing."""
        if self.peer.me in self.peer.run.spec_for(round.number).coordinators:
            self.steps.publisher.request()

    async def _agree(self, round: Round, base: Signed[Seal]) -> Signed[Seal] | None:
        """Seal in our slot, vote in the others', and apply the seal that counts, if one does."""

        async def take_turn() -> None:
            announcements = await self.steps.inbox.gather(round, base.message)
            await self.steps.coordinator.take_turn(round, announcements, self.records.history)

        async def coordinate() -> None:
            await both(take_turn(), self.steps.voter.vote(round))

        return (await both(coordinate(), self.peer.follower.follow(round)))[1]

    async def _observe(self, checker: PeerChecker, round: Round) -> Problems:
        """Note who announces, and after the close probe who is alive."""
        saw_them_close = self.peer.clock.block < round.close
        await self.steps.inbox.note_manifests(round)
        probes = await checker.probe_all()
        if saw_them_close:  # otherwise we could not tell a late manifest from one that we missed
            clock, stride = self.peer.clock, self.peer.run.spec.deadlines.stride
            async with clock.until(clock.block + stride):
                await self.steps.inbox.search(round)
        return probes

    async def _judge(
        self,
        checker: PeerChecker,
        round: Round,
        seal: Signed[Seal],
        base: Signed[Seal],
        probes: Problems,
    ) -> tuple[Manifests, list[Verdict]]:
        """Also returns the manifests of those whom we pay although the seal leaves them out."""
        view, announcements = self.peer.view, self.steps.inbox.noted(round)

        async def check_peers() -> tuple[Problems, list[str]]:
            return await both(checker.reducers(seal), checker.followers(seal, probes))

        (reducers, followers), upheld = await both(
            check_peers(),
            self.steps.appeals.hear(
                seal.message, base.message, announcements, self.records.history
            ),
        )
        # A coordinator must not be able to fail a miner by giving it parts that it never offered.
        offers = self.peer.directory.bandwidth
        reducers = {key: each for key, each in reducers.items() if each is None or offers(key)}
        claims = {hotkey: manifest.message.tokens for hotkey, manifest in upheld.items()}
        seen = Observations(
            *(self.steps.inbox.noted(round), probes, reducers, view.validators, followers),
            *(claims, self._outvoted(seal.message)),
        )
        return upheld, judge(view.neurons.values(), seal.message, seen)

    def _outvoted(self, sealed: Seal) -> dict[str, str]:
        """What coordinators have been caught at since the last verdicts."""
        objections, tracker = self.steps.voter.objections, self.peer.view.tracker
        caught, tracker.falsehoods = tracker.falsehoods, {}
        for hotkey, (seal, reason) in list(objections.items()):
            if seal != sealed:  # otherwise it was we who were outvoted, and that is a dispute
                caught[hotkey] = f"in its seal of round {seal.round}, {reason}"
                del objections[hotkey]
        return caught

    async def _audit(self, seal: Signed[Seal], base: Signed[Seal], upheld: Manifests) -> Findings:
        peer, message = self.peer, seal.message
        if message.hotkey == peer.me:
            self.steps.publisher.note_sealed(message, base.message)
        findings = Findings()
        if message.previous and message.previous.digest == base.ref.digest:
            audit = self.steps.audit_of(message, base.message)
            findings = await audit.run(self.records.history, upheld.values())
        if objection := self.steps.voter.objections.pop(message.hotkey, None):
            findings.disputes.append(as_reason(objection[1]))
        if all_reduce := peer.follower.all_reduces.get((message.round, message.hotkey)):
            findings.disputes += all_reduce.disputes
        if findings.disputes:
            self.steps.own_publisher.add_evidence(seal, findings.evidence)
        return findings

    def _report(
        self, judged: Judged, findings: Findings, qualities: tuple[Quality | None, Quality | None]
    ) -> Report:
        peer, records = self.peer, self.records
        checks = findings.checks if peer.run.spec.version >= 2 else None
        receipts = checks.receipts if checks else ()
        records.note_round(judged.round, judged.verdicts, findings.audits, receipts)
        report = Report(
            version=peer.run.spec.version,
            run=peer.run.id,
            hotkey=peer.me,
            round=judged.round,
            seal=judged.seal,
            verdicts=judged.verdicts,
            audits=tuple(findings.audits),
            shares=self.steps.weight_setter.shares(),
            held_out=qualities[0],
            train=qualities[1],
            grad_norm=judged.grad_norm,
            disputes=tuple(findings.disputes[:16]),
            checks=checks,
        )
        records.add(peer.signer.sign(report))
        self.steps.own_publisher.job.request()
        self.steps.weight_setter.job.request()
        return report

    async def _measure(self, seal: Signed[Seal]) -> tuple[Quality | None, Quality | None]:
        """The loss is only for the record, so the next round does not wait for it."""
        peer, message = self.peer, seal.message
        boundary, problem = peer.run.boundary(message.round + 1), "no time was left"
        if peer.clock.block < boundary or peer.run.is_over(message.round + 1):
            try:
                async with peer.clock.until(peer.run.round(message.round + 1).close - 1):
                    pages = peer.run.spec.publish.eval_pages
                    return await self.steps.worker.evaluate(message, pages, seal.ref.digest)
            except (UnavailableError, OSError) as error:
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
