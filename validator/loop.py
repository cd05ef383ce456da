"""The validator's round."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from protocol.base.errors import InvalidError, OperatorError, UnavailableError
from protocol.base.reasons import Cause
from protocol.base.schema import as_reason
from protocol.base.tasks import both
from protocol.messages import Audit, Manifest, Quality, Report, Seal, Signed, Verdict
from protocol.peer import Peer
from protocol.run import Round
from protocol.state.shard_cache import ShardCache
from protocol.sync.log import Entry, Tally
from protocol.training.evaluator import Scorer
from protocol.validity import check_manifest
from validator.admission import Announcement
from validator.auditing.favouritism import shunning
from validator.judging import Observations, judge
from validator.judging.peer_checker import Problems
from validator.publishing.records import Judged
from validator.sealing.coordinator import Coordinator
from validator.sequencing.sequencer import Sequencer
from validator.wiring import Steps

log = logging.getLogger(__name__)


class Validator:
    def __init__(
        self,
        peer: Peer,
        evaluator: Scorer,
        shards: ShardCache,
        coordinator: Callable[..., Coordinator] = Coordinator,
        sequencer: Callable[..., Sequencer] = Sequencer,
    ) -> None:
        if not peer.view.is_validator(peer.me) and peer.me not in peer.run.all_coordinators:
            raise OperatorError(
                f"hotkey {peer.me} is no validator of this run: it must be named in the run spec, "
                f"or hold a permit and more than {peer.run.spec.validator_stake:g} of stake; "
                "add stake, or use --role miner"
            )
        self.peer = peer
        self.steps = Steps(peer, evaluator, shards, coordinator, sequencer)
        self.steps.answer_requests(peer)
        self.records = self.steps.records
        self.steps.auditor.replays.on_audit = self._note_audit
        self.is_measuring = False
        self._idle_after: int | None = None

    def background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        steps = self.steps
        jobs = (steps.own_publisher.job, steps.weight_setter, steps.pins.job)
        syncing = [steps.sequencer.run(), steps.sums.run()]
        if self.peer.run.spec.is_replayed:  # a background task that returns ends the node
            syncing.append(steps.auditor.run())
        return [*steps.publisher.background_tasks(), *syncing, *(job.run() for job in jobs)]

    async def start(self) -> None:
        await self._make_up()
        self.steps.own_publisher.job.request()

    async def play_round(self, round: Round) -> None:
        peer, auditor = self.peer, self.steps.auditor
        peer.journal.show("wait")
        self.steps.pins.job.request()
        await both(self._measure_start(round), peer.clock.reach(round.boundary))
        peer.journal.enter("manifests")
        auditor.note_boundary()
        await peer.seals.catch_up()
        await self._make_up(before=round.number)
        self._mend_run_repo(round)
        self.records.note_swaps(peer.view.neurons.values())
        base = peer.state.head
        probes, seal = await both(self._observe(round), self._agree(round, base))
        noted = self.steps.inbox.noted(round)
        manifests = {key: each for key, each in noted.items() if not isinstance(each, Cause)}
        await auditor.search(round, base.message, manifests)
        if seal is None:
            self._note_skipped(round, base.message)
            if peer.run.is_void(round.number):  # the repo may hold void weights
                self._mend_run_repo(round)
            return
        peer.journal.enter("judge")
        verdicts = await self._judge(round, seal, base, probes)
        verdicts = await auditor.settle(seal, base.message, verdicts, manifests)
        grad_norm = _median_grad_norm(noted, seal.message)
        judged = Judged(
            round=round.number, seal=seal.ref.digest, verdicts=tuple(verdicts), grad_norm=grad_norm
        )
        self.records.save_verdicts(judged)
        disputes = self._disputes(seal)
        if seal.message.hotkey == peer.me:
            self.steps.publisher.note_sealed(seal.message, base.message)
        if round.number > self.records.history.round:
            due = {each.hotkey for each in auditor.replays.queue}
            self.records.note_round(round.number, verdicts, due, auditor.lumps)
            auditor.draw(round.number, verdicts)
            qualities, _ = await both(self._measure(seal), self._await_replays(round))
            if not peer.run.spec.publish.eval_pages:
                first, last = _reported_quality(noted, seal.message)
                if first and base.message.round == 0:
                    self.records.note_first_quality(first)
                    last = None if last == first else last  # a lone figure is round 0's
                qualities = last, None
            _log(self._report(judged, disputes, qualities), seal.message)
            if seal.message.hotkey == peer.me:
                self.steps.publisher.request()
        peer.journal.enter("wait")

    async def finish(self) -> None:
        await self._make_up()
        await self.steps.publisher.finish()

    async def close(self) -> None:
        """Everything is saved as it happens."""
        await self.steps.worker.close()

    def _note_skipped(self, round: Round, head: Seal) -> None:
        text = "round %d was skipped, and changes no score: "
        if self.steps.inbox.noted(round):
            log.info(text + "no seal was anchored", round.number)
        elif self._idle_after != head.round:
            self._idle_after = head.round
            text += "no manifest reached us. Until somebody trains, the run spends none of its "
            log.info(text + "rounds or schedule", round.number)
            self.steps.publisher.note_idle()

    async def _make_up(self, before: float = math.inf) -> None:
        """Report a round in which we were cut off: from its saved verdicts or, if we had only
        anchored it, from our seal alone."""
        peer, seal = self.peer, self.peer.state.head
        if judged := self.records.unreported():
            is_head = judged.seal == seal.ref.digest
            self._report(judged, (), await self._measure(seal) if is_head else (None, None))
        number, neurons = seal.message.round, peer.view.neurons
        if seal.message.hotkey == peer.me and self.records.history.round < number < before:
            verdicts = tuple(judge(neurons.values(), seal.message, Observations.missed(neurons)))
            judged = Judged(round=number, seal=seal.ref.digest, verdicts=verdicts, grad_norm=None)
            _log(self._report(judged, (), await self._measure(seal)), seal.message)
            self.steps.publisher.request()

    async def _measure_start(self, round: Round) -> None:
        """The loss before any training, against which a run's progress is read."""
        peer, records = self.peer, self.records
        if peer.state.head.message.round == 0 and records.first_quality is None:
            held_out, _ = await self._measure(peer.state.head, round.number)
            if held_out:
                log.info("round 0: held-out loss %.3f", held_out.loss)
                records.note_first_quality(held_out)

    def _mend_run_repo(self, round: Round) -> None:
        """In case the last round's coordinator failed between anchoring and publishing."""
        if self.peer.me in self.peer.run.spec_for(round.number).coordinators:
            self.steps.publisher.request()

    async def _agree(self, round: Round, base: Signed[Seal]) -> Signed[Seal] | None:
        """Seal in our slot, vote in the others', and apply the seal that counts, if one does."""

        async def coordinate() -> None:
            merged = set(Tally.of(self.peer.log.entries).fragments)
            gather = partial(self.steps.inbox.gather, round, base.message, merged)
            await both(
                self.steps.coordinator.take_turn(round, gather), self.steps.voter.vote(round)
            )

        return (await both(coordinate(), self.peer.seals.follow(round)))[1]

    async def _observe(self, round: Round) -> Problems:
        """Note who announces, and after the close probe who is alive."""
        saw_them_close = self.peer.clock.block < round.close
        await self.steps.inbox.note_manifests(round)
        probes = await self.steps.checker.probe_all()
        if saw_them_close:  # otherwise we could not tell a late manifest from one that we missed
            clock, stride = self.peer.clock, self.peer.run.spec.deadlines.stride
            async with clock.until(clock.block + stride):
                await self.steps.inbox.search(round)
        return probes

    async def _judge(
        self, round: Round, signed: Signed[Seal], base: Signed[Seal], probes: Problems
    ) -> list[Verdict]:
        peer, seal = self.peer, signed.message
        entries, heard = peer.log.entries_of(signed), self.steps.planner.heard
        moved = [e.members() for e in entries if e.block > round.boundary and e.members()]
        done = {key for key, each in heard.items() if not each.has_work}  # and so may leave
        silent = seal.members - done - set(moved[-1] if moved else ())
        upheld = self._left_out(round, seal, base.message, entries)
        followers = await self.steps.checker.followers(signed, probes)
        seen = Observations(
            announcements=self.steps.inbox.noted(round),
            probes=probes,
            reducers=self.steps.sums.take_problems(),
            validators=peer.view.validators,
            followers=followers,
            upheld=upheld,
            outvoted=self._outvoted(seal),
            silent=silent,
            shunning=shunning(entries),
        )
        return judge(peer.view.neurons.values(), seal, seen)

    def _left_out(
        self, round: Round, seal: Seal, base: Seal, entries: Sequence[Entry]
    ) -> dict[str, int]:
        """Where coordinators vote, we pay for what the records show merged, whatever the seal says.

        A voter cannot object to such a miner's absence, since the miner could have kept its
        manifest from the coordinator.
        """
        run, merged, found = self.peer.run, Tally.of(entries).fragments, {}
        for hotkey, announced in self.steps.inbox.noted(round).items():
            if isinstance(announced, Cause) or hotkey in seal.members or not merged[hotkey]:
                continue
            try:
                check_manifest(run, round, base, hotkey, announced.message)
            except InvalidError:
                continue
            share = len(merged[hotkey]) / len(self.peer.rule.layout.fragments)
            found[hotkey] = math.ceil(announced.message.tokens * share)
        return found if run.quorum(seal.round) > 1 else {}

    def _outvoted(self, sealed: Seal) -> dict[str, str]:
        """What coordinators have been caught at since the last verdicts."""
        objections, tracker = self.steps.voter.objections, self.peer.view.tracker
        caught, tracker.falsehoods = tracker.falsehoods, {}
        forks, self.peer.follower.forks = self.peer.follower.forks, {}
        for hotkey, (record, _) in forks.items():
            caught[hotkey] = f"it signed two records with the number {record.message.number}"
        for hotkey, (seal, reason) in list(objections.items()):
            if seal != sealed:  # otherwise it was we who were outvoted, and that is a dispute
                caught[hotkey] = f"in its seal of round {seal.round}, {reason}"
                del objections[hotkey]
        return caught

    def _disputes(self, seal: Signed[Seal]) -> list[str]:
        objection = self.steps.voter.objections.pop(seal.message.hotkey, None)
        if objection is None:
            return []
        self.steps.own_publisher.add_evidence(seal, ())
        return [as_reason(objection[1])]

    def _report(
        self,
        judged: Judged,
        disputes: Sequence[str],
        qualities: tuple[Quality | None, Quality | None],
    ) -> Report:
        peer, records = self.peer, self.records
        records.note_round(judged.round, judged.verdicts)
        accounts = {each.uid: records.history.account_of(each) for each in judged.verdicts}
        report = Report(
            run=peer.run.id,
            hotkey=peer.me,
            round=judged.round,
            seal=judged.seal,
            verdicts=judged.verdicts,
            audits=records.take_audits(),
            accounts={uid: account for uid, account in accounts.items() if account},
            shares=self.steps.weight_setter.shares(),
            held_out=qualities[0],
            train=qualities[1],
            grad_norm=judged.grad_norm,
            disputes=tuple(disputes[:16]),
        )
        records.add(peer.signer.sign(report))
        self.steps.own_publisher.job.request()
        self.steps.weight_setter.job.request()
        return report

    async def _await_replays(self, round: Round) -> None:
        """For a moment, so that this report may show a newcomer's pay; or the run's last audits."""
        peer, is_last = self.peer, self.peer.run.is_over(round.number + 1)
        soon = peer.clock.block + peer.run.spec.deadlines.reduce
        async with peer.clock.until(min(soon, peer.run.boundary(round.number + 1) - 1)):
            await self.steps.auditor.replays.idle(wholly=is_last)

    def _note_audit(self, audit: Audit) -> None:
        if neuron := self.peer.view.neurons.get(audit.hotkey):
            self.records.note_audit(neuron, audit)
            self.steps.weight_setter.job.request()
        if not audit.passed:
            self.steps.planner.unseat(audit.hotkey)

    async def _measure(
        self, seal: Signed[Seal], coming: int | None = None
    ) -> tuple[Quality | None, Quality | None]:
        """The next round waits for this if nobody else would seal it, which costs no miner any
        work. Otherwise we give up at its close, since we must take part."""
        peer, message, steps = self.peer, seal.message, self.steps
        if not (pages := peer.run.spec.publish.eval_pages):
            return None, None
        coming = coming or message.round + 1
        close, problem = peer.run.round(coming).close - 1, "no time was left"
        can_wait = peer.run.is_over(coming) or peer.run.spec_for(coming).coordinators == (peer.me,)
        async with peer.clock.until(close):
            await steps.pins.held_out_ready()
        self.is_measuring = True
        try:
            async with nullcontext() if can_wait else peer.clock.until(close):
                return await steps.worker.evaluate(message, pages, seal.ref.digest)
        except (UnavailableError, OSError) as error:
            problem = str(error)
        finally:
            self.is_measuring = False
        log.warning("round %d: could not measure the model: %s", message.round, problem)
        return None, None


def _reported_quality(
    announcements: Mapping[str, Announcement], seal: Seal
) -> tuple[Quality | None, Quality | None]:
    """The medians of the first and of the last held-out losses that own loops have reported."""
    reported = [each.held_out for each in _manifests_of(announcements, seal) if each.held_out]
    if not reported:
        return None, None
    first, last = (Quality(loss=statistics.median_low(e)) for e in zip(*reported, strict=True))
    return first, last


def _manifests_of(announcements: Mapping[str, Announcement], seal: Seal) -> list[Manifest]:
    found = (announcements.get(hotkey) for hotkey in seal.members)
    return [each.message for each in found if each and not isinstance(each, Cause)]


def _median_grad_norm(announcements: Mapping[str, Announcement], seal: Seal) -> float | None:
    declared = (each.grad_norm for each in _manifests_of(announcements, seal))
    norms = [norm for norm in declared if norm is not None]
    return statistics.median_low(norms) if norms else None


def _log(report: Report, seal: Seal) -> None:
    counts = Counter(verdict.status for verdict in report.verdicts)
    summary = ", ".join(f"{count} {status}" for status, count in counts.items())
    loss = f", held-out loss {report.held_out.loss:.3f}" if report.held_out else ""
    log.info("round %d applied: %s%s, state %s", seal.round, summary, loss, seal.state_digest[:12])
